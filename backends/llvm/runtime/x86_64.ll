; The x86-64-specific part of the thread pool.

define internal i64 @cpu.float_mode() nounwind {
  %cell = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %cell)
  %mxcsr = load i32, ptr %cell
  %mode = zext i32 %mxcsr to i64
  ret i64 %mode
}

define internal void @cpu.set_float_mode(i64 %mode) nounwind {
  %cell = alloca i64
  store i64 %mode, ptr %cell
  call void @llvm.x86.sse.ldmxcsr(ptr %cell)
  ret void
}

define internal void @cpu.relax() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}
