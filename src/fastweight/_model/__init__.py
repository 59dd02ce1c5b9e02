"""Architectures, each mapping (tokens, state) to (hidden, new state)."""
