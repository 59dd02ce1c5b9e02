"""Tells how a JSON file holds its records: as lines, in an array, or in an array in an object."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastweight._text.conversations import as_conversation
from fastweight._text.fields import FieldPath
from fastweight._text.formats.json_records import decode_at, read_json_lines, read_json_values
from fastweight._text.formats.wrapped_arrays import Outline, read_wrapped, training_split
from fastweight._text.records import Record
from fastweight._text.source_file import SourceFile, read_at_least

HEAD_CHARS = 1 << 20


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
    outline = Outline(head, value)
    if wanted and (named := outline.array_named_by(wanted)):
        inside = tuple(name.split(".", len(named))[-1] for name in wanted)
        return JsonRecords(read_wrapped(whole, named, file, is_chosen=True), inside, True, named)
    if not outline.is_record(wanted):
        if (path := outline.main_array()) is not None:
            if file.options.splits is not None:
                path = training_split(path, file)
            return JsonRecords(read_wrapped(whole, path, file), wanted, True, path)
        if not wanted:
            return None
    return JsonRecords(read_json_values(whole, file.name), wanted, True)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(as_conversation(value))
