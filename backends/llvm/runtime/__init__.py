"""Loading compiled code, and the thread pool and allocator that it calls."""
