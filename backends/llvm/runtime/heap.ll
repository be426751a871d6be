; Memory for temporaries, aligned to 64 bytes.
;
; malloc returns large blocks to the system, so every call would page-fault them in again. Blocks from 64 KiB to 128 MiB
; are therefore rounded up to a power of two and cached for reuse, up to 256 MiB in all. The cache is lock-free, which
; also makes it safe across fork. A block has a two-word header: its size class (log2 of its size, or 0 if it is never
; cached) and the pointer that malloc returned.

; The cache of free blocks. Each entry is 0, or a block's address plus its size class.
@heap.shelf = internal global [128 x i64] zeroinitializer, align 128
@heap.kept_bytes = internal global i64 0, align 128

declare ptr @malloc(i64)
declare void @free(ptr)
declare i64 @pthread_self()

; Each thread starts probing at its own entry, so it tends to get back the block that is in its CPU cache.
define internal ptr @heap.place(i64 %step) nounwind {
  %thread = call i64 @pthread_self()
  %hash = mul i64 %thread, -7046029254386353131
  %start = lshr i64 %hash, 57
  %unwrapped = add i64 %start, %step
  %position = and i64 %unwrapped, 127
  %place = getelementptr i64, ptr @heap.shelf, i64 %position
  ret ptr %place
}

; Removes a block of size class %class from the cache, or one of any class if that is 0. Null if there is none.
define internal ptr @heap.take(i64 %class) nounwind {
entry:
  %any = icmp eq i64 %class, 0
  br label %look
look:
  %step = phi i64 [ 0, %entry ], [ %step.next, %next ]
  %place = call ptr @heap.place(i64 %step)
  %word = load atomic i64, ptr %place monotonic, align 8
  %found = and i64 %word, 63
  %same = icmp eq i64 %found, %class
  %filled = icmp ne i64 %word, 0
  %fits = select i1 %any, i1 %filled, i1 %same
  br i1 %fits, label %grab, label %next
grab:
  %exchange = cmpxchg ptr %place, i64 %word, i64 0 acquire monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %taken, label %next
taken:
  %bytes = shl i64 1, %found
  atomicrmw sub ptr @heap.kept_bytes, i64 %bytes monotonic
  %address = xor i64 %word, %found
  %block = inttoptr i64 %address to ptr
  ret ptr %block
next:
  %step.next = add i64 %step, 1
  %more = icmp ult i64 %step.next, 128
  br i1 %more, label %look, label %none
none:
  ret ptr null
}

define internal ptr @heap.allocate(i64 %bytes) nounwind {
entry:
  %absurd = icmp slt i64 %bytes, 0
  br i1 %absurd, label %fail, label %classify
classify:
  %above.least = sub i64 %bytes, 65536
  %keeps = icmp ule i64 %above.least, 134152192
  br i1 %keeps, label %search, label %fresh
search:
  %last = sub i64 %bytes, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %last, i1 true)
  %power = sub i64 64, %zeros
  %rounded = shl i64 1, %power
  %kept = call ptr @heap.take(i64 %power)
  %missing = icmp eq ptr %kept, null
  br i1 %missing, label %fresh, label %reuse
reuse:
  ret ptr %kept
fresh:
  %class = phi i64 [ 0, %classify ], [ %power, %search ]
  %size = phi i64 [ %bytes, %classify ], [ %rounded, %search ]
  %padded = add i64 %size, 80
  %raw = call ptr @malloc(i64 %padded)
  %refused = icmp eq ptr %raw, null
  br i1 %refused, label %fail, label %label
label:
  %beyond = getelementptr i8, ptr %raw, i64 79
  %block = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
  %class.at = getelementptr i64, ptr %block, i64 -2
  %raw.at = getelementptr i64, ptr %block, i64 -1
  store i64 %class, ptr %class.at
  store ptr %raw, ptr %raw.at
  %huge = icmp uge i64 %bytes, 4194304
  br i1 %huge, label %advise, label %done
advise:
  %inside = getelementptr i8, ptr %block, i64 65535
  %page = call ptr @llvm.ptrmask.p0.i64(ptr %inside, i64 -65536)
  %length = sub i64 %size, 131072
  call void @system.use_huge_pages(ptr %page, i64 %length)
  br label %done
done:
  ret ptr %block
fail:
  ret ptr null
}

define internal void @heap.release(ptr %block) nounwind {
entry:
  %absent = icmp eq ptr %block, null
  br i1 %absent, label %done, label %classify
classify:
  %class.at = getelementptr i64, ptr %block, i64 -2
  %class = load i64, ptr %class.at
  %keeps = icmp ne i64 %class, 0
  br i1 %keeps, label %count, label %discard
count:
  %bytes = shl i64 1, %class
  %address = ptrtoint ptr %block to i64
  %word = or i64 %address, %class
  atomicrmw add ptr @heap.kept_bytes, i64 %bytes monotonic
  br label %weigh
weigh:
  %total = load atomic i64, ptr @heap.kept_bytes monotonic, align 8
  %over = icmp sgt i64 %total, 268435456
  br i1 %over, label %evict, label %shelve
evict:
  ; Evict cached blocks, or sizes that are no longer requested would fill the cache forever.
  %old = call ptr @heap.take(i64 0)
  %bare = icmp eq ptr %old, null
  br i1 %bare, label %uncount, label %evicted
evicted:
  call void @heap.discard(ptr %old)
  br label %weigh
shelve:
  %step = phi i64 [ 0, %weigh ], [ %step.next, %next ]
  %place = call ptr @heap.place(i64 %step)
  %exchange = cmpxchg ptr %place, i64 0, i64 %word release monotonic
  %placed = extractvalue { i64, i1 } %exchange, 1
  br i1 %placed, label %done, label %next
next:
  %step.next = add i64 %step, 1
  %more = icmp ult i64 %step.next, 128
  br i1 %more, label %shelve, label %evict
uncount:
  atomicrmw sub ptr @heap.kept_bytes, i64 %bytes monotonic
  br label %discard
discard:
  call void @heap.discard(ptr %block)
  br label %done
done:
  ret void
}

define internal void @heap.discard(ptr %block) nounwind {
  %raw.at = getelementptr i64, ptr %block, i64 -1
  %raw = load ptr, ptr %raw.at
  call void @free(ptr %raw)
  ret void
}
