"""Names and numbers as messages spell them."""

import re
import shlex
import sys


def for_the_shell(*words: object) -> str:
    """Part of a command to copy."""
    return " ".join(map(_for_cmd if sys.platform == "win32" else shlex.quote, map(str, words)))


def _for_cmd(word: str) -> str:
    """cmd.exe takes no single quotes, and `list2cmdline` would leave `<`, `|` and `&` bare."""
    if re.fullmatch(r"[\w./\\:+-]+", word):
        return word
    return '"' + re.sub(r'\\+(?="|\Z)', r"\g<0>\g<0>", word).replace('"', '""') + '"'


def printable(text: str) -> str:
    """Escape control characters, and the bytes of a file name that are not UTF-8."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def such_as(count: int, path: str) -> str:
    """The first of `count` files, in brackets."""
    return f"({'such as ' * (count > 1)}{printable(path)})"


def in_units(size: int) -> str:
    for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return counted(size, "byte")
