"""Composite operators, written as branch-free routines on a `Term` so that they vectorize unchanged."""
