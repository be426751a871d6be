; The macOS-specific part of the runtime. macOS has neither CPU affinity nor transparent huge pages.

@system.cpus_name = private constant [13 x i8] c"hw.activecpu\00"

declare i32 @sysctlbyname(ptr, ptr, ptr, ptr, i64)

; The number of CPUs that this process may run on, or 0 if unknown.
define internal i64 @system.cpus() nounwind {
  %count.at = alloca i32
  %size.at = alloca i64
  store i32 0, ptr %count.at
  store i64 4, ptr %size.at
  call i32 @sysctlbyname(ptr @system.cpus_name, ptr %count.at, ptr %size.at, ptr null, i64 0)
  %count = load i32, ptr %count.at
  %wide = zext i32 %count to i64
  ret i64 %wide
}

define internal void @system.use_huge_pages(ptr %start, i64 %length) nounwind {
  ret void
}
