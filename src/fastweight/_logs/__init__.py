"""Watching a log: which kinds of line are normal, and what to say of the others."""
