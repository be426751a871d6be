; A second runtime, whose parallel loops use the caller's OpenMP team instead of the pool's workers. An idle OpenMP
; worker spins for milliseconds, so a pool worker that ran right after it would get only half of a core.

; A runtime, followed by the library's GOMP_parallel and omp_get_thread_num.
%Borrower = type { ptr, ptr, ptr, ptr, i32, ptr, ptr }

@cinnpy_openmp_runtime = global %Borrower { ptr @openmp.parallel_for, ptr @pool.claim, ptr @heap.allocate, ptr @heap.release, i32 1, ptr null, ptr null }

define internal i32 @openmp.parallel_for(ptr %runtime, ptr %task, ptr %closure, i64 %count) nounwind {
entry:
  %job = alloca %Job, align 64
  %seats = call i64 @pool.acquire(ptr %runtime, i64 %count)
  %alone = icmp eq i64 %seats, 0
  br i1 %alone, label %serial, label %deal
serial:
  %serial.status = call i32 @pool.serial(ptr %task, ptr %closure, i64 %count)
  ret i32 %serial.status
deal:
  call void @pool.deal(ptr %job, ptr %task, ptr %closure, i64 %count, i64 %seats)
  %parallel.at = getelementptr %Borrower, ptr @cinnpy_openmp_runtime, i64 0, i32 5
  %parallel = load ptr, ptr %parallel.at
  ; Always use the whole team: for a smaller one, libgomp would terminate the unused threads.
  call void %parallel(ptr @openmp.member, ptr %job, i32 0, i32 0)
  %status = call i32 @pool.release(ptr %job)
  ret i32 %status
}

; If the team has fewer threads than there are seats, its threads steal the shares of the empty seats.
define internal void @openmp.member(ptr %job) nounwind {
entry:
  %ask.at = getelementptr %Borrower, ptr @cinnpy_openmp_runtime, i64 0, i32 6
  %ask = load ptr, ptr %ask.at
  %narrow = call i32 %ask()
  %number = sext i32 %narrow to i64
  %fields = load %Job, ptr %job
  %seats = extractvalue %Job %fields, 3
  %seated = icmp slt i64 %number, %seats
  br i1 %seated, label %work, label %done
work:
  %own.mode = call i64 @cpu.float_mode()
  %mode = extractvalue %Job %fields, 5
  call void @cpu.set_float_mode(i64 %mode)
  call void @pool.work(ptr %job, i64 %number)
  call void @cpu.set_float_mode(i64 %own.mode)
  br label %done
done:
  ret void
}
