; The profiler's table has a slot for each thread: its pthread_t, then the number of its stage, or 0 for none.
; Slots are taken in order, so the first that has no owner ends the table.

declare i64 @pthread_self()
declare i32 @usleep(i32)

define ptr @word_of_thread(ptr %table) nounwind {
start:
  %self = call i64 @pthread_self()
  br label %look
look:
  %slot = phi ptr [ %table, %start ], [ %next, %taken ], [ %slot, %take ]
  %owner = load atomic i64, ptr %slot monotonic, align 8
  %is_free = icmp eq i64 %owner, 0
  br i1 %is_free, label %take, label %taken
take:
  %tried = cmpxchg ptr %slot, i64 0, i64 %self monotonic monotonic
  br label %look
taken:
  %next = getelementptr i8, ptr %slot, i64 $slot_bytes
  %is_ours = icmp eq i64 %owner, %self
  br i1 %is_ours, label %found, label %look
found:
  %word = getelementptr i8, ptr %slot, i64 8
  ret ptr %word
}

; Until *stop is set, adds each tick to the doubles at %ticks, in equal parts for each thread that is in a stage.
define void @sample(ptr %table, ptr %ticks, ptr %stop) nounwind {
start:
  br label %tick
tick:
  %slept = call i32 @usleep(i32 100)
  %busy = call double @share_out(ptr %table, ptr %ticks, double 0.0)
  %stopped = load atomic i32, ptr %stop monotonic, align 4
  %goes_on = icmp eq i32 %stopped, 0
  br i1 %goes_on, label %tick, label %done
done:
  ret void
}

; Recurses over the slots, reading each stage word once. On the way back, the number of busy threads is known.
define internal double @share_out(ptr %slot, ptr %ticks, double %busy_before) nounwind {
start:
  %owner = load atomic i64, ptr %slot monotonic, align 8
  %is_end = icmp eq i64 %owner, 0
  br i1 %is_end, label %end, label %read
end:
  ret double %busy_before
read:
  %word = getelementptr i8, ptr %slot, i64 8
  %stage = load atomic i32, ptr %word monotonic, align 4
  %is_busy = icmp ne i32 %stage, 0
  %one = uitofp i1 %is_busy to double
  %busy_here = fadd double %busy_before, %one
  %next = getelementptr i8, ptr %slot, i64 $slot_bytes
  %busy = call double @share_out(ptr %next, ptr %ticks, double %busy_here)
  br i1 %is_busy, label %add, label %done
add:
  %count = getelementptr double, ptr %ticks, i32 %stage
  %old = load double, ptr %count
  %part = fdiv double 1.0, %busy
  %new = fadd double %old, %part
  store double %new, ptr %count
  br label %done
done:
  ret double %busy
}
