"""Readers of files that hold many records."""
