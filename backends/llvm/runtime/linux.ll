; The Linux-specific part of the runtime.

declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @madvise(ptr, i64, i32)

; The number of CPUs that this process may run on, or 0 if unknown.
define internal i64 @system.cpus() nounwind {
entry:
  %cpus = alloca [64 x i64]
  call void @llvm.memset.p0.i64(ptr %cpus, i8 0, i64 512, i1 false)
  call i32 @sched_getaffinity(i32 0, i64 512, ptr %cpus)
  br label %count
count:
  %word = phi i64 [ 0, %entry ], [ %word.next, %count ]
  %before = phi i64 [ 0, %entry ], [ %visible, %count ]
  %bits.at = getelementptr i64, ptr %cpus, i64 %word
  %bits = load i64, ptr %bits.at
  %ones = call i64 @llvm.ctpop.i64(i64 %bits)
  %visible = add i64 %before, %ones
  %word.next = add i64 %word, 1
  %more = icmp ult i64 %word.next, 64
  br i1 %more, label %count, label %done
done:
  ret i64 %visible
}

define internal void @system.use_huge_pages(ptr %start, i64 %length) nounwind {
  call i32 @madvise(ptr %start, i64 %length, i32 14) ; MADV_HUGEPAGE
  ret void
}
