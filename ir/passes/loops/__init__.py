"""Passes that simplify, partition and unroll loops."""
