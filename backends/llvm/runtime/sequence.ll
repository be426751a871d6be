; Calls several kernels in turn. %calls holds, for each: its core's address, the number of its arguments, and those.
; Returns how many of the calls succeeded before one failed.
define i64 @cinnpy_sequence(ptr %calls, i64 %count, ptr %runtime) nounwind {
entry:
  br label %look
look:
  %done = phi i64 [ 0, %entry ], [ %done.next, %run ]
  %call = phi ptr [ %calls, %entry ], [ %call.next, %run ]
  %more = icmp slt i64 %done, %count
  br i1 %more, label %run, label %exit
run:
  %core = load ptr, ptr %call
  %length.at = getelementptr i64, ptr %call, i64 1
  %length = load i64, ptr %length.at
  %args = getelementptr i64, ptr %call, i64 2
  %status = call i32 %core(ptr %args, ptr %runtime)
  %call.next = getelementptr i64, ptr %args, i64 %length
  %done.next = add i64 %done, 1
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %exit, label %look
exit:
  ret i64 %done
}
