"""Tells how a JSON file holds its records: as lines, in an array, or in an array in an object."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastweight._text import fields
from fastweight._text.conversations import as_conversation
from fastweight._text.formats.json_records import DECODER, read_json_lines, read_json_values
from fastweight._text.records import Record
from fastweight._text.source_file import SourceFile, read_at_least

HEAD_CHARS = 1 << 20
_MAX_WRAPPERS = 4
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')


class JsonRecords(NamedTuple):
    records: Iterator[Record]
    wanted: tuple[str, ...]
    """The names of --text-field, as seen from a record."""
    is_from_one_object: bool = False
    array: str = ""


def open_json(pieces: Iterator[str], file: SourceFile) -> JsonRecords | None:
    """None means that the file holds no records."""
    wanted, name = file.options.text_fields, file.name
    head = read_at_least(pieces, 1 if file.is_pipe else HEAD_CHARS)
    whole, start = itertools.chain([head], pieces), len(head) - len(head.lstrip())
    first_line, _, rest = head[start:].partition("\n")
    if head.startswith("{", start) and not file.is_pipe:
        value, stop = _decode_at(head, start)
        if not head[stop:].strip() and (value is not None or file.suffix == ".json"):
            return _open_object(head, start, value, pieces, file)
    if re.match(r"\s*\[\s*\{", head):
        is_lines = bool(rest.strip()) and _is_conversation(_decode_at(first_line, 0)[0])
    else:
        is_whole = first_line.rstrip().endswith("}") or not rest
        is_lines = file.suffix in (".jsonl", ".ndjson") or (first_line[:1] == "{" and is_whole)
    if is_lines:
        return JsonRecords(read_json_lines(whole, name), wanted)
    if head.startswith(("[", "{"), start) or wanted or not head:
        return JsonRecords(read_json_values(whole, name), wanted)
    return None


def _open_object(
    head: str, start: int, value: Any, rest: Iterator[str], file: SourceFile
) -> JsonRecords | None:
    """`value` is None if the object is damaged, or goes on past `head`."""
    wanted = file.options.text_fields
    samples = fields.sample_fields([value])
    path, at = _largest_member(head, start)
    array, whole = ".".join(path), itertools.chain([head], rest)
    is_array = head.startswith("[", at)
    if wanted:
        inside = tuple(name.removeprefix(f"{array}.") for name in wanted)
        is_record = inside == wanted and (
            array in wanted or fields.find_fields(samples, wanted) is not None
        )
    else:
        inside, guess = wanted, fields.guess_fields(samples) or ()
        is_known = len(guess) > 1 or any(fields.is_usual(each) for each in guess)
        is_in_array = is_array and any(len(each) > len(path) for each in guess)
        is_most = 2 * fields.size(samples, guess) > fields.size(samples, samples)
        is_long_text = head.startswith('"', at) and fields.is_usual(path)
        is_record = is_long_text or (is_known and is_most and not is_in_array)
    if is_array and not is_record:
        items = read_json_values(
            itertools.chain([head[at:]], rest), file.name, head.count("\n", 0, at) + 1, True
        )
        return JsonRecords(items, inside, True, array)
    if is_record or wanted or file.suffix != ".json":
        return JsonRecords(read_json_values(whole, file.name), wanted, file.suffix == ".json")
    return None


def _largest_member(head: str, start: int) -> tuple[fields.FieldPath, int]:
    """The path and place of the innermost member that is most of the text."""
    path: fields.FieldPath = ()
    while head.startswith("{", start) and len(path) < _MAX_WRAPPERS:
        size, at, key = max(_members(head, start), default=(0, 0, ""))
        if 2 * size <= len(head):
            break
        path, start = (*path, key), at
    return path, start


def _members(head: str, start: int) -> Iterator[tuple[int, int, str]]:
    while key := _KEY.match(head, start):
        start = _decode_at(head, key.end())[1]
        yield start - key.end(), key.end(), _decode_at(key[1], 0)[0] or ""


def _decode_at(text: str, start: int) -> tuple[Any, int]:
    """A value and its end. One that cannot be read is None, and ends with the text."""
    try:
        return DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        # The next line of JSON Lines can follow a first that is damaged.
        next_line = text.find("\n{", start, error.pos + 1 if error.pos > start else None)
        return None, len(text) if next_line < 0 else next_line
    except (ValueError, RecursionError):
        return None, len(text)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(as_conversation(value))
