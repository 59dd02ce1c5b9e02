"""Streams the records of JSON Lines and JSON arrays."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from fastweight._text import records
from fastweight._text.records import Record, record_too_large, split_lines
from fastweight._text.skip_log import UnreadableError
from fastweight._text.source_file import read_at_least

MAX_NESTING = 200
_TRAILER_CHARS = 4096
_TOO_DEEP = f"JSON nested more than {MAX_NESTING} deep"

# Exports often leave tabs and other control characters in strings unescaped.
DECODER = json.JSONDecoder(strict=False)
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def first_object(head: str) -> dict[str, Any] | None:
    """The object that the first line holds, if it holds one."""
    line = head.lstrip().partition("\n")[0]
    try:
        return DECODER.decode(line) if line.startswith("{") else None
    except (ValueError, RecursionError):
        return None


def read_json_lines(pieces: Iterator[str], name: str) -> Iterator[Record]:
    for number, line in enumerate(split_lines(pieces, name), 1):
        # Files that were joined end to end have a byte order mark at each seam.
        if not (text := line.strip().removeprefix("\ufeff")):
            continue
        value = problem = None
        try:
            value = DECODER.decode(text)
            problem = _TOO_DEEP if _is_too_deep(value, text) else None
        except RecursionError:
            problem = _TOO_DEEP
        except ValueError as error:
            problem = f"invalid JSON ({getattr(error, 'msg', error)})"
        yield Record(f"line {number}", value, len(line), problem)


def read_json_values(
    pieces: Iterator[str], name: str, line: int = 1, is_wrapped: bool = False
) -> Iterator[Record]:
    """The items of an array, or else values that follow one another, however they are laid out.

    The text starts at `line` of its file. That of a wrapped array goes on with its object's end.
    """
    text, start = "", 0
    in_array = exhausted = False
    while True:
        stop = _BETWEEN_ITEMS.match(text, start).end()  # type: ignore[union-attr]
        line += text.count("\n", start, stop)
        start = stop
        if text.startswith("]" if in_array else "[", start):
            in_array = not in_array
            start += 1
            if is_wrapped and not in_array:
                _check_rest(itertools.chain([text[start:]], pieces), line)
                return
            continue
        if exhausted and start == len(text):
            if in_array:
                raise UnreadableError(f"line {line}: the JSON array is never closed")
            return
        try:
            value, stop = DECODER.raw_decode(text, start)
        except RecursionError as error:
            raise UnreadableError(f"line {line}: {_TOO_DEEP}") from error
        except ValueError as error:
            if exhausted or not _wants_more(error):
                reason = getattr(error, "msg", error)
                raise UnreadableError(f"line {line}: invalid JSON ({reason})") from error
            if len(text) - start > records.MAX_RECORD_CHARS:
                raise record_too_large(name, f"line {line}") from error
            # Doubling keeps the time linear for a record that spans many pieces.
            more = read_at_least(pieces, max(1, len(text) - start))
            text, start, exhausted = text[start:] + more, 0, not more
            continue
        if stop - start > records.MAX_RECORD_CHARS:
            raise record_too_large(name, f"line {line}")
        problem = _TOO_DEEP if _is_too_deep(value, text[start:stop]) else None
        yield Record(f"line {line}", value, stop - start, problem)
        line += text.count("\n", start, stop)
        start = stop


def _check_rest(rest: Iterator[str], line: int) -> None:
    """A few fields after the array say how it was made. Any more would be a loss."""
    if (size := sum(map(len, rest))) > _TRAILER_CHARS:
        raise UnreadableError(f"line {line}: {size:,} more characters follow the array of records")


def _wants_more(error: ValueError) -> bool:
    """Whether the text could be valid and merely cut short."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16
    )


def _is_too_deep(value: Any, text: str) -> bool:
    if len(text) < 4096 and text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, (dict, list))]):
            return False
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return True
