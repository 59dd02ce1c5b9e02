"""What the readers of all formats give, and the limit on its size."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastweight._errors import InputError
from fastweight._text.wording import printable

MAX_RECORD_CHARS = 64 << 20


class Record(NamedTuple):
    place: str
    """Where it is in its file, such as "line 12" or "row 12". Empty if it is the whole file."""
    value: Any
    size: int
    problem: str | None = None


def record_too_large(name: str, place: str) -> InputError:
    return InputError(
        f"{printable(name)}, {place or 'line 1'}: a record is longer than {MAX_RECORD_CHARS:,} "
        "characters, or is never closed. Fix it, or save it as a plain text file, which may have "
        "any size."
    )


def split_lines(pieces: Iterator[str], name: str) -> Iterator[str]:
    """Lines with their ends. Unlike `str.splitlines`, only LF, CRLF and CR end one."""
    partial: list[str] = []
    size = count = 0
    for piece in pieces:
        if not (lines := io.StringIO(piece, newline="").readlines()):
            continue
        if (size := size + len(lines[0])) > MAX_RECORD_CHARS:
            raise record_too_large(name, f"line {count + 1}")
        unfinished = [] if piece.endswith(("\n", "\r")) else [lines.pop()]
        if lines:
            lines[0] = "".join([*partial, lines[0]])
            partial, size = [], sum(map(len, unfinished))
        partial += unfinished
        count += len(lines)
        yield from lines
    if partial:
        yield "".join(partial)
