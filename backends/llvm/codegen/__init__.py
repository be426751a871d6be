"""From a lowered program to LLVM IR."""
