"""Streams the records of JSON Lines and JSON arrays."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fastweight._text import records
from fastweight._text.records import Record, record_too_large, split_lines
from fastweight._text.skip_log import UnreadableError
from fastweight._text.source_file import read_at_least

MAX_NESTING = 200
_TOO_DEEP = f"JSON nested more than {MAX_NESTING} deep"

# Exports often leave tabs and other control characters in strings unescaped.
DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,:]*")


def decode_at(text: str, start: int) -> tuple[Any, int]:
    """A value and its end. One that cannot be read is None, and ends with the text."""
    try:
        return DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, len(text)


def read_json_lines(pieces: Iterator[str], name: str) -> Iterator[Record]:
    for number, line in enumerate(split_lines(pieces, name), 1):
        # Files that were joined end to end have a byte order mark at each seam.
        if not (text := line.strip().removeprefix("\ufeff")):
            continue
        value, problem = parse_json(text)
        yield Record(f"line {number}", value, len(line), problem)


def parse_json(text: str) -> tuple[Any, str | None]:
    """A value, and what is wrong with it."""
    try:
        value = DECODER.decode(text)
        return value, _TOO_DEEP if _is_too_deep(value, text) else None
    except RecursionError:
        return None, _TOO_DEEP
    except ValueError as error:
        return None, f"invalid JSON ({getattr(error, 'msg', error)})"


def read_json_values(pieces: Iterator[str], name: str) -> Iterator[Record]:
    """The items of an array, or else values that follow one another, however they are laid out."""
    scanner = JsonScanner(pieces, name)
    while opening := scanner.peek():
        yield from scanner.items() if opening == "[" else [scanner.value()]


class JsonScanner:
    """Steps through JSON of any size, holding one value at a time."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._text, self._start, self._line = "", 0, 1

    def peek(self) -> str:
        """The first character of what comes next, or "" at the end."""
        while True:
            self._advance(_BETWEEN_VALUES.match(self._text, self._start).end())  # type: ignore[union-attr]
            if self._start < len(self._text) or not self._read_more():
                return self._text[self._start : self._start + 1]

    def items(self) -> Iterator[Record]:
        """The values in the array or object that comes next."""
        for _ in self.keys():
            yield self.value()

    def keys(self) -> Iterator[str]:
        """Enters the array or object that comes next. The caller reads a value after each key."""
        is_object = self.peek() == "{"
        self._advance(self._start + 1)
        while (following := self.peek()) != ("}" if is_object else "]"):
            if not following:
                kind = "object" if is_object else "array"
                raise UnreadableError(f"line {self._line}: the JSON {kind} is never closed")
            yield str(self.value().value) if is_object else ""
        self._advance(self._start + 1)

    def value(self) -> Record:
        self.peek()
        place = f"line {self._line}"
        value, stop = self._decode(place)
        if (size := stop - self._start) > records.MAX_RECORD_CHARS:
            raise record_too_large(self._name, place)
        problem = _TOO_DEEP if _is_too_deep(value, self._text[self._start : stop]) else None
        self._advance(stop)
        return Record(place, value, size, problem)

    def _decode(self, place: str) -> tuple[Any, int]:
        while True:
            try:
                value, stop = DECODER.raw_decode(self._text, self._start)
            except RecursionError as error:
                raise UnreadableError(f"{place}: {_TOO_DEEP}") from error
            except ValueError as error:
                if _wants_more(error) and len(self._text) - self._start > records.MAX_RECORD_CHARS:
                    raise record_too_large(self._name, place) from error
                if not (_wants_more(error) and self._read_more()):
                    reason = getattr(error, "msg", error)
                    raise UnreadableError(f"{place}: invalid JSON ({reason})") from error
            else:
                may_go_on = isinstance(value, int | float) and len(self._text) - stop < 3  # 1e-|5
                if not (may_go_on and self._read_more()):
                    return value, stop

    def _read_more(self) -> bool:
        # Doubling keeps the time linear for a record that spans many pieces.
        if more := read_at_least(self._pieces, max(1, len(self._text) - self._start)):
            self._text, self._start = self._text[self._start :] + more, 0
        return bool(more)

    def _advance(self, stop: int) -> None:
        self._line += self._text.count("\n", self._start, stop)
        self._start = stop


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
