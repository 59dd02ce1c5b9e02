"""Keeps users' text from being taken for commands by whatever shows it."""

import re

# Control characters other than tab and newline, and the marks that reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Spell out whatever a terminal would obey, so that users' text stays text."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
