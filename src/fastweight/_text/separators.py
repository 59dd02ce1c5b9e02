"""Cuts a text file into documents at the lines that only mark where one ends."""

import re
import shlex
from collections.abc import Iterator

from fastweight._text import records
from fastweight._text.records import Record, record_too_large, split_lines
from fastweight._text.source_file import SourceFile

_USUAL = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_USUAL_LINE = re.compile(rf"\n[ \t]*({'|'.join(map(re.escape, _USUAL))})[ \t\r]*(?:\n|\Z)")
_SEARCHED_CHARS = 1 << 20


def suggest_separator(head: str, file: SourceFile) -> None:
    is_likely = "<" in head and any(marker in head for marker in _USUAL)  # A quick first look.
    if is_likely and (line := _USUAL_LINE.search(head, 0, _SEARCHED_CHARS)):
        file.doubt(
            "files with separators",
            f"{file.name} has lines that are only {line[1]}, which are read as text. To have "
            f"them separate documents, give --separator {shlex.quote(line[1])}",
        )


def read_separated(pieces: Iterator[str], separator: str, name: str) -> Iterator[Record]:
    lines: list[str] = []
    first, size = 1, 0
    for number, line in enumerate(split_lines(pieces, name), 1):
        if line.strip() != separator:
            lines.append(line)
            if (size := size + len(line)) > records.MAX_RECORD_CHARS:
                raise record_too_large(name, f"line {first}")
            continue
        if (text := "".join(lines)).strip():
            yield Record(f"line {first}", text, size)
        lines, first, size = [], number + 1, 0
    if (text := "".join(lines)).strip():
        yield Record(f"line {first}" if first > 1 else "", text, size)
