"""Records, which the readers of all formats give, and plain text cut into lines or records."""

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastweight._errors import InputError
from fastweight._text.source import SourceFile
from fastweight._text.wording import for_the_shell, printable

MAX_RECORD_CHARS = 64 << 20
_MARKERS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_SEPARATOR_LINE = re.compile(rf"\n[ \t]*({'|'.join(map(re.escape, _MARKERS))})[ \t\r]*(?:\n|\Z)")
_SEARCHED_CHARS = 1 << 20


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


def suggest_separator(head: str, file: SourceFile) -> None:
    is_likely = "<" in head and any(marker in head for marker in _MARKERS)  # A quick first look.
    if is_likely and (line := _SEPARATOR_LINE.search(head, 0, _SEARCHED_CHARS)):
        file.doubt(
            "files with separators",
            f"{file.name} has lines that are only {line[1]}, which are read as text. To have "
            f"them separate documents, give --separator {for_the_shell(line[1])}",
        )


def read_separated(pieces: Iterator[str], separator: str, name: str) -> Iterator[Record]:
    """Cuts a text into documents at the lines that only mark where one ends."""
    lines: list[str] = []
    first, size = 1, 0
    for number, line in enumerate(split_lines(pieces, name), 1):
        if line.strip() != separator:
            lines.append(line)
            if (size := size + len(line)) > MAX_RECORD_CHARS:
                raise record_too_large(name, f"line {first}")
            continue
        if (text := "".join(lines)).strip():
            yield Record(f"line {first}", text, size)
        lines, first, size = [], number + 1, 0
    if (text := "".join(lines)).strip():
        yield Record(f"line {first}" if first > 1 else "", text, size)
