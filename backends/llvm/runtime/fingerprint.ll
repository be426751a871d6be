; A hash of the elements at some addresses. Each is a cache miss, so they are shared among the threads, and no term of
; the sum waits for another.

; The addresses, a mask with the bits of one element, and the sum.
%Sample = type { ptr, i64, i64 }

define i64 @cinnpy_fingerprint(ptr %sample, i64 %count, ptr %runtime) nounwind {
  %parallel_for = load ptr, ptr %runtime
  call i32 %parallel_for(ptr %runtime, ptr @fingerprint.task, ptr %sample, i64 %count)
  %sum.at = getelementptr %Sample, ptr %sample, i64 0, i32 2
  %sum = load i64, ptr %sum.at
  ret i64 %sum
}

define internal i32 @fingerprint.task(ptr %sample, ptr %cursor) nounwind {
entry:
  %addresses = load ptr, ptr %sample
  %mask.at = getelementptr %Sample, ptr %sample, i64 0, i32 1
  %mask = load i64, ptr %mask.at
  %end.at = getelementptr i64, ptr %cursor, i64 1
  br label %chunk
chunk:
  %begin = load i64, ptr %cursor
  %end = load i64, ptr %end.at
  br label %look
look:
  %k = phi i64 [ %begin, %chunk ], [ %k.next, %step ]
  %sum = phi i64 [ 0, %chunk ], [ %sum.next, %step ]
  %more = icmp slt i64 %k, %end
  br i1 %more, label %step, label %add
step:
  %slot = getelementptr i64, ptr %addresses, i64 %k
  %address = load i64, ptr %slot
  ; An aligned word cannot cross into another page.
  %aligned = and i64 %address, -8
  %word.at = inttoptr i64 %aligned to ptr
  %word = load i64, ptr %word.at
  %bits = shl i64 %address, 3
  %shift = and i64 %bits, 56
  %shifted = lshr i64 %word, %shift
  %element = and i64 %shifted, %mask
  %salt = mul i64 %address, -7046029254386353131
  %salted = xor i64 %element, %salt
  %wide = zext i64 %salted to i128
  %product = mul i128 %wide, 13787848793156543929
  %upper = lshr i128 %product, 64
  %folded = xor i128 %product, %upper
  %term = trunc i128 %folded to i64
  %sum.next = add i64 %sum, %term
  %k.next = add i64 %k, 1
  br label %look
add:
  %sum.at = getelementptr %Sample, ptr %sample, i64 0, i32 2
  atomicrmw add ptr %sum.at, i64 %sum monotonic
  %claimed = call i32 @pool.claim(ptr %cursor)
  %is_done = icmp eq i32 %claimed, 0
  br i1 %is_done, label %exit, label %chunk
exit:
  ret i32 0
}
