"""Statements, blocks, modules and programs."""
