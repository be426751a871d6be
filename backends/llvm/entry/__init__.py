"""The native entry, which takes a Python call to compiled code without running Python."""
