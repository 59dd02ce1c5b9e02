"""The versions of the rules that turn files into documents, and hold some of them out.

A run keeps the version that it began with, since a lost cache must be rebuilt to the same tokens.
"""

READING_VERSION = 3
"""Raise it, once between two releases, when existing corpora would be read differently."""
HELD_OUT_BOUNDS = {1: (0.005, 0.25), 2: (0.025, 0.125), 3: (0.025, 0.125)}
"""By version. Among few documents, chance could hold out a smaller or larger share than these."""


def finds_twins(reading: int) -> bool:
    return reading >= 3


def is_outdated(reading: int) -> bool:
    return reading < READING_VERSION
