"""Streams the records of JSON Lines and JSON arrays."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fastweight._text import fields
from fastweight._text.fields import Record, record_too_large
from fastweight._text.skip_log import UnreadableError

MAX_NESTING = 200
_TOO_DEEP = f"JSON nested more than {MAX_NESTING} deep"

# Exports often leave tabs and other control characters in strings unescaped.
_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)?")


def split_lines(pieces: Iterator[str], name: str) -> Iterator[str]:
    """Lines with their ends. Unlike `str.splitlines`, only LF, CRLF and CR end one."""
    partial: list[str] = []
    size = number = 0
    for piece in pieces:
        for line in _LINE.findall(piece):
            partial.append(line)
            size += len(line)
            if size > fields.MAX_RECORD_CHARS:
                raise record_too_large(name, f"line {number + 1}")
            if line.endswith(("\n", "\r")):
                line, partial, size = "".join(partial), [], 0
                number += 1
                yield line
    if size:
        yield "".join(partial)


def is_array_of_objects(head: str) -> bool:
    return re.match(r"\s*\[\s*\{", head) is not None


def is_json_lines(head: str) -> bool:
    """Whether the text starts with an object that is whole on its line."""
    first, _, rest = head.lstrip().partition("\n")
    return first.startswith("{") and (first.rstrip().endswith("}") or not rest)


def first_object(head: str) -> dict[str, Any] | None:
    """The object that the first line holds, if it holds one."""
    line = head.lstrip().partition("\n")[0]
    try:
        return _DECODER.decode(line) if line.startswith("{") else None
    except (ValueError, RecursionError):
        return None


def read_json_lines(pieces: Iterator[str], name: str) -> Iterator[Record]:
    for number, line in enumerate(split_lines(pieces, name), 1):
        # Files that were joined end to end have a byte order mark at each seam.
        if not (text := line.strip().removeprefix("\ufeff")):
            continue
        value = problem = None
        try:
            value = _DECODER.decode(text)
            problem = _TOO_DEEP if _is_too_deep(value) else None
        except RecursionError:
            problem = _TOO_DEEP
        except ValueError as error:
            problem = f"invalid JSON ({getattr(error, 'msg', error)})"
        yield Record(f"line {number}", value, len(line), problem)


def read_json_values(pieces: Iterator[str], name: str) -> Iterator[Record]:
    """The items of an array, or else values that follow one another, however they are laid out."""
    text, start, line = "", 0, 1
    in_array = exhausted = False
    while True:
        stop = _BETWEEN_ITEMS.match(text, start).end()  # type: ignore[union-attr]
        line += text.count("\n", start, stop)
        start = stop
        if text.startswith("]" if in_array else "[", start):
            in_array = not in_array
            start += 1
            continue
        if exhausted and start == len(text):
            if in_array:
                raise UnreadableError(f"line {line}: the JSON array is never closed")
            return
        try:
            value, stop = _DECODER.raw_decode(text, start)
        except RecursionError as error:
            raise UnreadableError(f"line {line}: {_TOO_DEEP}") from error
        except ValueError as error:
            if exhausted or not _wants_more(error):
                reason = getattr(error, "msg", error)
                raise UnreadableError(f"line {line}: invalid JSON ({reason})") from error
            if len(text) - start > fields.MAX_RECORD_CHARS:
                raise record_too_large(name, f"line {line}") from error
            # Doubling keeps the time linear for a record that spans many pieces.
            more = read_at_least(pieces, max(1, len(text) - start))
            text, start, exhausted = text[start:] + more, 0, not more
            continue
        if stop - start > fields.MAX_RECORD_CHARS:
            raise record_too_large(name, f"line {line}")
        yield Record(
            f"line {line}", value, stop - start, _TOO_DEEP if _is_too_deep(value) else None
        )
        line += text.count("\n", start, stop)
        start = stop


def read_at_least(pieces: Iterator[str], size: int) -> str:
    parts = []
    while size > 0 and (piece := next(pieces, None)) is not None:
        parts.append(piece)
        size -= len(piece)
    return "".join(parts)


def _wants_more(error: ValueError) -> bool:
    """Whether the text could be valid and merely cut short."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16
    )


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, (dict, list))]):
            return False
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return True
