; The thread count of exported code. A count below 1 is replaced on first use by CINNPY_NUM_THREADS, or else by the
; number of CPUs that affinity and the container's cgroup quota allow.

@size.variable = private constant [19 x i8] c"CINNPY_NUM_THREADS\00"
@size.v2 = private constant [23 x i8] c"/sys/fs/cgroup/cpu.max\00"
@size.v1_quota = private constant [36 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_quota_us\00"
@size.v1_period = private constant [37 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_period_us\00"
@size.mode = private constant [2 x i8] c"r\00"
@size.format = private constant [8 x i8] c"%ld %ld\00"

declare ptr @getenv(ptr)
declare i64 @atol(ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)

define internal i64 @pool.threads(ptr %setting) nounwind {
entry:
  %count = load atomic i32, ptr %setting monotonic, align 4
  %given = sext i32 %count to i64
  %is.set = icmp sgt i64 %given, 0
  br i1 %is.set, label %done, label %choose
choose:
  %default = call i64 @size.default()
  %bounded = call i64 @llvm.umin.i64(i64 %default, i64 $max_threads)
  %narrow = trunc i64 %bounded to i32
  store atomic i32 %narrow, ptr %setting monotonic, align 4
  br label %done
done:
  %chosen = phi i64 [ %given, %entry ], [ %bounded, %choose ]
  %threads = call i64 @llvm.umin.i64(i64 %chosen, i64 $max_threads)
  ret i64 %threads
}

define internal i64 @size.default() nounwind {
entry:
  %numbers = alloca [3 x i64]
  %text = call ptr @getenv(ptr @size.variable)
  %unset = icmp eq ptr %text, null
  br i1 %unset, label %ask, label %parse
parse:
  %asked = call i64 @atol(ptr %text)
  %valid = icmp sgt i64 %asked, 0
  br i1 %valid, label %obey, label %ask
obey:
  ret i64 %asked
ask:
  %visible = call i64 @system.cpus()
  store [3 x i64] [i64 0, i64 100000, i64 0], ptr %numbers
  %period.at = getelementptr i64, ptr %numbers, i64 1
  call void @size.read(ptr @size.v1_quota, ptr %numbers)
  call void @size.read(ptr @size.v1_period, ptr %period.at)
  call void @size.read(ptr @size.v2, ptr %numbers)
  ; With no quota the value stays 0 or is -1, and the unsigned division below gives a huge limit.
  %quota = load i64, ptr %numbers
  %period = load i64, ptr %period.at
  %divisor = call i64 @llvm.smax.i64(i64 %period, i64 2)
  %less = sub i64 %quota, 1
  %whole = udiv i64 %less, %divisor
  %allowed = add i64 %whole, 1
  %usable = call i64 @llvm.umin.i64(i64 %visible, i64 %allowed)
  %threads = call i64 @llvm.umax.i64(i64 %usable, i64 1)
  ret i64 %threads
}

; Reads the numbers, two at most, that a file starts with.
define internal void @size.read(ptr %path, ptr %first) nounwind {
entry:
  %file = call ptr @fopen(ptr %path, ptr @size.mode)
  %absent = icmp eq ptr %file, null
  br i1 %absent, label %done, label %read
read:
  %second = getelementptr i64, ptr %first, i64 1
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @size.format, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %done
done:
  ret void
}
