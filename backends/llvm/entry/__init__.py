"""The native entry point, which takes a call from Python to compiled code without running any Python."""
