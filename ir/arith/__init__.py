"""Reasoning about index arithmetic: ranges, simplification, overflow bounds and isl."""
