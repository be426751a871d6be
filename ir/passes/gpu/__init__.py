"""Passes for the GPU: threads, shared memory and barriers."""
