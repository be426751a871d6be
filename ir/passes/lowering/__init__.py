"""Passes that turn blocks and buffers into plain statements."""
