"""Finds and streams the records in a JSON object, such as those of {"data": [...]}."""

import itertools
import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastweight._text import fields
from fastweight._text.dataset_splits import rule_for_split, split_called
from fastweight._text.fields import FieldPath
from fastweight._text.formats.json_records import JsonScanner, decode_at
from fastweight._text.read_options import TRAIN
from fastweight._text.records import Record
from fastweight._text.source_file import SourceFile

_MAX_WRAPPERS = 4
_NOTE_CHARS = 256
"""A member as short as this says how the file was made, and is no loss."""
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')


class _Member(NamedTuple):
    size: int
    start: int
    key: str
    value: Any


class Outline:
    """What the start of an object shows. `value` is the object, if that is all of it."""

    def __init__(self, head: str, value: Any) -> None:
        self._head, self._is_whole = head, value is not None
        self._samples = fields.sample_fields([value])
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
                is_later = not self._is_whole and f'"{key}"' not in self._head
                return tuple(path[:depth]) if is_later and split_called(key) else ()
            if self._head.startswith("[", start := member.start):
                return tuple(path[:depth])
        return ()

    def is_record(self, wanted: tuple[str, ...]) -> bool:
        """Whether the object is itself one record."""
        samples, path = self._samples, self._path
        if wanted:
            return ".".join(path) in wanted or fields.find_fields(samples, wanted) is not None
        if self._head.startswith('"', self._start) and fields.is_usual(path):
            return True
        guess = fields.guess_fields(samples) or ()
        if not fields.is_known(samples, guess):
            return False
        if self._holds_records(self._start) and any(len(each) > len(path) for each in guess):
            return False
        return 2 * fields.size(samples, guess) > fields.size(samples, fields.prose_fields(samples))

    def main_array(self, prefers_train: bool) -> FieldPath | None:
        path, holds_records = self._path, self._holds_records(self._start)
        if prefers_train:
            parent = path[:-1] if holds_records else path
            for member in self._members(self._locate(parent)):
                if split_called(member.key) == TRAIN and self._holds_records(member.start):
                    return (*parent, member.key)
            if holds_records and path and split_called(path[-1]) and not self._is_whole:
                return (*parent, TRAIN)
        return path if holds_records else None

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

    def _locate(self, path: FieldPath) -> int:
        start = 0
        for key in path:
            start = next(each.start for each in self._members(start) if each.key == key)
        return start

    def _members(self, start: int) -> Iterator[_Member]:
        while key := _KEY.match(self._head, start):
            value, start = decode_at(self._head, key.end())
            yield _Member(start - key.end(), key.end(), decode_at(key[1], 0)[0] or "", value)


def read_wrapped(
    pieces: Iterator[str], path: FieldPath, file: SourceFile, is_chosen: bool = False
) -> Iterator[Record]:
    """The records at `path`. Unless the user chose it, what else there is counts as lost."""
    scanner, others = JsonScanner(pieces, file.name), {}

    def walk(here: FieldPath) -> Iterator[Record]:
        opening = scanner.peek()
        if opening not in ("[", "{"):
            others[here] = scanner.value().size
        elif here == path:
            yield from scanner.items()
        elif here == path[: len(here)] and opening == "{":
            for key in scanner.keys():  # noqa: SIM118 (it is no dictionary)
                yield from walk((*here, key))
        else:
            others[here] = sum(item.size for item in scanner.items())

    while scanner.peek():
        yield from walk(())
    is_data_set = bool(path) and split_called(path[-1]) == TRAIN
    for other, size in others.items():
        name = ".".join(other)
        if is_data_set and other and (split := split_called(other[-1])):
            file.left_out[rule_for_split(split)] += 1
        elif size > _NOTE_CHARS and is_chosen:
            file.left_out["by --text-field"] += 1
        elif size > _NOTE_CHARS or (other and other[-1] in ("text", "body")):
            cure = f"to choose, give --text-field {shlex.quote(f'{name}.FIELD')}"
            yield Record("", None, size, f"{name!r} is not read, only {'.'.join(path)!r}; {cure}")
