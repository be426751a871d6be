"""The schedule primitives, one family to a file."""
