"""What a call needs on any target: describing arrays, binding arguments, and staging copies."""
