"""Decisions that follow from a schedule: storage, GPU kernels, sliding windows, prefetches and instructions."""
