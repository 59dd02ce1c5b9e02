"""Layers that carry information along a sequence: (x, state, resets) to (y, new state)."""
