"""What counts as a name in code, or a word in prose."""

import re

# The scripts from Thai onwards put no spaces between words, so each sentence would be a new name.
_LETTER = r"A-Za-z_\u00c0-\u0dff\u1e00-\u1fff"
_PART = f"[0-9{_LETTER}]"
NAME = re.compile(f"(?<!{_PART})(?:[{_LETTER}]|{_PART}{{5}}){_PART}*")
"""A long number counts too, since it stands for one thing, such as an account."""


def mentions(text: str, name: str) -> bool:
    """Whether the name stands there whole. The pattern opens with it, which is far quicker."""
    return name in text and bool(re.search(f"{name}(?!{_PART})(?<!{_PART}{name})", text))
