"""The operators that are written in terms of others: branch-free routines on a `Term`, which vectorize as they are."""
