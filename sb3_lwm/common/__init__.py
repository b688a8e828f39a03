"""Spaces, argument validation, serialization and memory limits."""
