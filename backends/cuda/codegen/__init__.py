"""From a lowered program to CUDA C."""
