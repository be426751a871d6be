"""Modules and programs as text and diagrams."""
