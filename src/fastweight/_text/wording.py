"""Names and numbers as messages spell them."""

import shlex
import subprocess
import sys


def for_the_shell(*words: object) -> str:
    """Part of a command to copy. On Windows, cmd.exe takes no single quotes."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(map(str, words))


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
