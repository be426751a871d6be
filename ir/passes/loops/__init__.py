"""Passes that simplify, cut and unroll loops."""
