; The AArch64-specific part of the thread pool.

define internal i64 @cpu.float_mode() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}

define internal void @cpu.set_float_mode(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}

; `yield` does nothing on most cores, whereas `isb` waits a little.
define internal void @cpu.relax() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}
