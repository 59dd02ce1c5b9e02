"""Streams the records of a JSON file: its lines, its array, or an array in its object."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastweight._text import fields, records
from fastweight._text.fields import FieldPath, as_conversation
from fastweight._text.read_options import TRAIN
from fastweight._text.records import Record, record_too_large, split_lines
from fastweight._text.selection import rule_for_split, split_called, training_pattern
from fastweight._text.skip_log import UnreadableError
from fastweight._text.source import SourceFile, read_at_least
from fastweight._text.wording import for_the_shell

HEAD_CHARS = 1 << 20
_MAX_WRAPPERS = 4
_NOTE_CHARS = 256
"""A member as short as this says how the file was made, and is no loss."""
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')
MAX_NESTING = 200
_TOO_DEEP = f"JSON nested more than {MAX_NESTING} deep"

# Exports often leave tabs and other control characters in strings unescaped.
DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,:]*")


class JsonRecords(NamedTuple):
    records: Iterator[Record]
    wanted: tuple[str, ...]
    """The names of --text-field, as seen from a record."""
    is_from_one_object: bool = False
    array: FieldPath = ()


def open_json(pieces: Iterator[str], file: SourceFile) -> JsonRecords | None:
    """None means that the file holds no records."""
    wanted, name = file.options.text_fields, file.name
    head = read_at_least(pieces, 1 if file.is_pipe else HEAD_CHARS)
    whole, start = itertools.chain([head], pieces), len(head) - len(head.lstrip())
    first_line, _, rest = head[start:].partition("\n")
    if head.startswith("{", start) and not file.is_pipe:
        value, stop = decode_at(head, start)
        is_damaged_line = rest.startswith("{") and not first_line.rstrip().endswith("[")
        is_cut = value is None and file.suffix == ".json" and not is_damaged_line
        if is_cut or (value is not None and not head[stop:].strip()):
            return _open_object(head[start:], value, whole, file)
    if re.match(r"\s*\[\s*\{", head):
        is_lines = bool(rest.strip()) and _is_conversation(decode_at(first_line, 0)[0])
    else:
        is_whole = first_line.rstrip().endswith("}") or not rest
        is_lines = file.suffix in (".jsonl", ".ndjson") or (first_line[:1] == "{" and is_whole)
    if is_lines:
        return JsonRecords(read_json_lines(whole, name), wanted)
    if head.startswith(("[", "{"), start) or wanted or not head:
        return JsonRecords(read_json_values(whole, name), wanted)
    return None


def _open_object(
    head: str, value: Any, whole: Iterator[str], file: SourceFile
) -> JsonRecords | None:
    """`value` is None if the object is damaged, or goes on past `head`."""
    wanted = file.options.text_fields
    if file.suffix != ".json":
        return JsonRecords(read_json_values(whole, file.name), wanted)
    outline = _Outline(head, value)
    if wanted and (named := outline.array_named_by(wanted)):
        inside = tuple(name.split(".", len(named))[-1] for name in wanted)
        return JsonRecords(_read_wrapped(whole, named, file, is_chosen=True), inside, True, named)
    if not outline.is_record(wanted):
        if (path := outline.main_array()) is not None:
            if file.options.splits is not None:
                path = _training_split(path, file)
            return JsonRecords(_read_wrapped(whole, path, file), wanted, True, path)
        if not wanted:
            return None
    return JsonRecords(read_json_values(whole, file.name), wanted, True)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(as_conversation(value))


class _Member(NamedTuple):
    size: int
    start: int
    key: str
    value: Any


class _Outline:
    """What the start of an object shows. `value` is the object, if that is all of it."""

    def __init__(self, head: str, value: Any) -> None:
        self._head, self._is_whole = head, value is not None
        self._samples = fields.sample_fields([self._start_of(0) if value is None else value])
        self._path, self._start = self._largest_member()

    def array_named_by(self, wanted: tuple[str, ...]) -> FieldPath:
        """The array that all the names reach into, as "data.text" does into "data"."""
        *path, _ = wanted[0].split(".")
        start = 0
        for depth, key in enumerate(path, 1):
            if not all(name.startswith(".".join([*path[:depth], ""])) for name in wanted):
                break
            member = next((each for each in self._members(start) if each.key == key), None)
            if member is None:
                may_come_later = not (self._is_whole or self._is_in_items(wanted))
                return tuple(path[:depth]) if may_come_later else ()
            if self._head.startswith("[", start := member.start):
                return tuple(path[:depth])
        return ()

    def is_record(self, wanted: tuple[str, ...]) -> bool:
        """Whether the object is itself one record."""
        samples, path = self._samples, self._path
        if wanted:
            is_on_top = ".".join(path) in wanted or fields.find_fields(samples, wanted) is not None
            return is_on_top or not (self._is_whole or self._is_in_items(wanted))
        if self._head.startswith('"', self._start) and fields.is_usual(path):
            return True
        guess = fields.guess_fields(samples) or ()
        if not fields.is_known(samples, guess):
            return False
        if self._holds_records(self._start) and any(len(each) > len(path) for each in guess):
            return False
        return 3 * fields.size(samples, guess) > fields.size(samples, fields.prose_fields(samples))

    def main_array(self) -> FieldPath | None:
        if self._holds_records(self._start):
            return self._path
        members = self._members(self._start)
        splits = (x.key for x in members if split_called(x.key) and self._holds_records(x.start))
        return next(((*self._path, key) for key in splits), None)

    def _is_in_items(self, wanted: tuple[str, ...]) -> bool:
        items = {path[len(self._path) :]: texts for path, texts in self._samples.items()}
        return any(fields.find_field(items, name) is not None for name in wanted)

    def _start_of(self, start: int, depth: int = 0) -> Any:
        """As much of a value as the head holds."""
        if self._head.startswith("{", start) and depth < _MAX_WRAPPERS:
            return {
                key: self._start_of(at, depth + 1) if value is None else value
                for _, at, key, value in self._members(start)
            }
        items = []
        if self._head.startswith("[", start):
            with contextlib.suppress(UnreadableError):
                for item in JsonScanner(iter([self._head[start:]]), "").items():
                    items.append(item.value)
        return items

    def _holds_records(self, start: int) -> bool:
        """An array does, and so does an object that has a record under each id."""
        if not self._head.startswith("{", start):
            return self._head.startswith("[", start)
        first = [member.value for member in itertools.islice(self._members(start), 3)]
        if len(first) < 3 or not all(
            isinstance(x, dict) and list(x) == list(first[0]) for x in first
        ):
            return False
        samples = fields.sample_fields(first)
        return fields.is_known(samples, fields.guess_fields(samples) or ())

    def _largest_member(self) -> tuple[FieldPath, int]:
        """The path and place of the innermost member that is most of the text."""
        path: FieldPath = ()
        start = 0
        while len(path) < _MAX_WRAPPERS and not self._holds_records(start):
            member = max(self._members(start), key=lambda each: each.size, default=None)
            if member is None or 2 * member.size <= len(self._head):
                break
            path, start = (*path, member.key), member.start
        return path, start

    def _members(self, start: int) -> Iterator[_Member]:
        while key := _KEY.match(self._head, start):
            value, start = decode_at(self._head, key.end())
            yield _Member(start - key.end(), key.end(), decode_at(key[1], 0)[0] or "", value)


def _training_split(path: FieldPath, file: SourceFile) -> FieldPath:
    """("train", "data") for ("test", "data"), if the file has such a member anywhere."""
    for depth, key in enumerate(path):
        if split_called(key) in (None, TRAIN):
            continue
        member, tail = re.compile(rf'"({training_pattern(key)})"\s*:\s*[\[{{]'), ""
        for piece in file.text():
            if found := member.search(tail + piece):
                return (*path[:depth], found[1], *path[depth + 1 :])
            tail = piece[-_NOTE_CHARS:]
    return path


def _read_wrapped(
    pieces: Iterator[str], path: FieldPath, file: SourceFile, is_chosen: bool = False
) -> Iterator[Record]:
    """The records at `path`. Unless the user chose it, what else there is counts as lost."""
    scanner, others = JsonScanner(pieces, file.name), {}

    def walk(here: FieldPath) -> Iterator[Record]:
        opening = scanner.peek()
        if opening not in ("[", "{"):
            others[here] = scanner.value().size, ""
        elif here == path and is_chosen and opening == "{":
            yield scanner.value()
        elif here == path:
            yield from scanner.items()
        elif here == path[: len(here)] and opening == "{":
            for key in scanner.keys():  # noqa: SIM118 (it is no dictionary)
                yield from walk((*here, key))
        else:
            others[here] = sum(item.size for item in scanner.items()), ".FIELD"

    while scanner.peek():
        yield from walk(())
    is_data_set = TRAIN in map(split_called, path)
    for other, (size, inner) in others.items():
        name = ".".join(other)
        if is_data_set and other and (split := split_called(other[-1])):
            file.left_out[rule_for_split(split)] += 1
        elif size > _NOTE_CHARS and is_chosen:
            file.left_out["by --text-field"] += 1
        elif size > _NOTE_CHARS or (other and other[-1] in ("text", "body", "question")):
            cure = f"to choose, give --text-field {for_the_shell(name + inner)}"
            yield Record("", None, size, f"{name!r} is not read, only {'.'.join(path)!r}; {cure}")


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
