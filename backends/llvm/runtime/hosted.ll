; Under Python, backends/runtime/thread_count.py keeps the number of threads up to date.

define internal i64 @pool.threads(ptr %setting) nounwind {
  %count = load atomic i32, ptr %setting monotonic, align 4
  %wide = sext i32 %count to i64
  ret i64 %wide
}
