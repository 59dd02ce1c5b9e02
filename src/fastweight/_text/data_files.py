"""Decides from a data file's first records which fields are its text, or that it has none."""

import itertools
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from fastweight._errors import InputError
from fastweight._text import fields
from fastweight._text.credentials import blank
from fastweight._text.fields import Fields, Samples
from fastweight._text.formats.columnar import read_columnar
from fastweight._text.formats.json_files import open_json
from fastweight._text.formats.json_records import first_object, read_json_lines
from fastweight._text.formats.tables import read_table
from fastweight._text.records import Record
from fastweight._text.skip_log import UnreadableError
from fastweight._text.source import COLUMNAR_FORMATS, DATA_FORMATS
from fastweight._text.source_file import SourceFile, read_at_least

SAMPLE_RECORDS, SAMPLE_CHARS = 200, 16 << 20
SETTINGS_FILE_BYTES = 64 << 10
"""Nobody needs to be told that a JSON file as small as this, in a folder, is read as text."""


class DataFile(NamedTuple):
    format: str
    records: Iterator[Record]
    fields: Fields = ((),)
    field_names: str = ""


def open_data_file(file: SourceFile) -> DataFile | None:
    """None means that the file is plain text."""
    wanted = file.options.text_fields
    if file.suffix in COLUMNAR_FORMATS:
        return _choose_fields(file, read_columnar(file), wanted)
    if file.is_pipe and not wanted:
        return None
    if file.suffix not in DATA_FORMATS and not file.is_pipe:
        if not (wanted and _is_json_lines_by_content(file)):
            return None
        return _choose_fields(file, read_json_lines(file.text(), file.name), wanted)
    pieces = file.text()
    head = read_at_least(pieces, 1)
    pieces_again = itertools.chain([head], pieces)
    if file.suffix in (".csv", ".tsv") or (file.is_pipe and head.lstrip()[:1] not in ("[", "{")):
        return _choose_fields(file, read_table(pieces_again, file), wanted)
    opened = open_json(pieces_again, file)
    if opened is None:
        return _read_as_text(file)
    chosen = _choose_fields(file, opened.records, opened.wanted, opened.is_from_one_object)
    if chosen and opened.array:
        array = fields.list_fields([opened.array])
        file.notice("wrapped arrays", f"Reading the items of {array} in {file.name}.")
    return chosen


def _is_json_lines_by_content(file: SourceFile) -> bool:
    """Logs and dumps hold JSON Lines under any name: "app.log", "RC_2015-01.zst"."""
    first, is_named = first_object(read_at_least(file.text(), 4096)), file.source.is_named
    if first:
        samples, wanted = fields.sample_fields([first]), file.options.text_fields
        return is_named or any(fields.find_field(samples, name) for name in wanted)
    if is_named:
        file.notice(
            "files without fields",
            f"Reading {file.name} as plain text; --text-field needs JSON Lines, or a name that "
            "ends in .json, .csv, .tsv, .parquet or .arrow.",
        )
    return False


def _choose_fields(
    file: SourceFile,
    records: Iterator[Record],
    wanted: tuple[str, ...],
    is_from_one_object: bool = False,
) -> DataFile | None:
    sample, damage = _sample(records, wanted)
    good = [record.value for record in sample if not record.problem]
    samples = fields.sample_fields(good)
    # Projects keep their settings in JSON, and those are text like the rest of the project.
    may_be_settings = file.suffix == ".json" and (
        not file.source.is_named or (not wanted and (is_from_one_object or (good and not samples)))
    )
    name, records = DATA_FORMATS.get(file.suffix, "records"), _resumed(sample, records, damage)
    if not good:  # What there is will be listed as damaged.
        is_text = may_be_settings and (sample or damage)
        return _read_as_text(file) if is_text else DataFile(name, records)

    chosen = _find_wanted(samples, good, wanted) if wanted else fields.guess_fields(samples)
    prose = fields.prose_fields(samples)
    if may_be_settings and not wanted and not fields.is_known(samples, chosen or ()):
        is_minor = 2 * fields.size(samples, prose) < sum(record.size for record in sample)
        are_labels = is_minor and all(fields.is_slight(samples[path]) for path in prose)
        is_small = file.source.size <= SETTINGS_FILE_BYTES
        if not prose or (are_labels and not file.source.is_named and (is_small or not chosen)):
            return _read_as_text(file)
    if chosen:
        present = tuple(path for path in chosen if wanted or path in samples)
        if not wanted:
            _report_guess(file, samples, present)
        return DataFile(name, records, chosen, fields.list_fields(present))
    if may_be_settings and (not prose or (is_from_one_object and len(good) == 1)):
        return _read_as_text(file)
    if prose or file.source.is_named or file.suffix in COLUMNAR_FORMATS:
        raise _no_field(file, samples, wanted)
    return _read_as_text(file)


def _sample(
    records: Iterator[Record], wanted: tuple[str, ...]
) -> tuple[list[Record], UnreadableError | None]:
    """The first records: as many as it takes to choose, so that a pipe stays live."""
    sample: list[Record] = []
    size, missing = 0, set(wanted)
    try:
        for record in records:
            sample.append(record)
            size += record.size
            if wanted and not record.problem:
                found = fields.sample_fields([record.value])
                missing = {name for name in missing if fields.find_field(found, name) is None}
            if (wanted and not missing) or len(sample) == SAMPLE_RECORDS or size > SAMPLE_CHARS:
                break
    except UnreadableError as error:
        return sample, error  # The records before it are good.
    return sample, None


def _resumed(
    sample: list[Record], rest: Iterator[Record], damage: UnreadableError | None
) -> Iterator[Record]:
    yield from sample
    if damage:
        raise damage
    yield from rest


def _find_wanted(samples: Samples, values: list[object], wanted: tuple[str, ...]) -> Fields | None:
    """A field may be inside messages. Beside text, it may be a number, or empty at first."""
    if found := fields.find_fields(samples, wanted):
        return found
    paths = (tuple(name.split(".")) for name in wanted)
    inner: Samples = {x: [] for x in paths if any(fields.text_of(value, (x,)) for value in values)}
    if not any(fields.find_field(inner | samples, name) is not None for name in wanted):
        return None
    keys: Samples = {(key,): [] for value in values if isinstance(value, dict) for key in value}
    return fields.find_fields(keys | inner | samples, wanted)


def _report_guess(file: SourceFile, samples: Samples, chosen: Fields) -> None:
    names = fields.list_fields(chosen)
    if (longer := fields.longer_field(samples, chosen)) is not None:
        file.doubt(
            "unread fields",
            f"Reading field {names} of {file.name}, though {fields.list_fields([longer])} holds "
            "more text. To choose, give --text-field, once or several times.",
        )
    elif (text := fields.find_field(samples, "text")) and text not in chosen:
        file.doubt(
            "unread fields",
            f"Reading field {names} of {file.name}, since 'text' holds far less. To choose, give "
            "--text-field, once or several times.",
        )
    elif names and (len(samples) > len(chosen) or not all(map(fields.is_usual, chosen))):
        noun = "field" if len(chosen) == 1 else "fields"
        file.notice("guessed fields", f"Reading {noun} {names} of {file.name}.")


def _no_field(file: SourceFile, samples: Samples, wanted: tuple[str, ...]) -> Exception:
    missing = [name for name in wanted if fields.find_field(samples, name) is None]
    problem = f"has no field {missing[0]!r}" if missing else "has no one obvious text field"
    problem += f" (candidates: {fields.list_fields(samples) or 'none that hold text'})"
    cure = "choose one with --text-field" if samples else "to read it whole, give --as-text"
    if not samples and file.suffix in COLUMNAR_FORMATS:
        cure = "save the text in a column of strings"
    if not wanted and 1 < len(prose := fields.prose_fields(samples)) <= 4:
        flags = " ".join(f"--text-field {shlex.quote(blank('.'.join(path)))}" for path in prose)
        cure += f", or join them: {flags}"
    if file.source.is_named:
        return InputError(f"{file.name} {problem}. {cure[0].upper()}{cure[1:]}.")
    return UnreadableError(f"{problem}; {cure}")


def _read_as_text(file: SourceFile) -> DataFile | None:
    source = file.source
    if source.is_named or file.suffix != ".json" or source.size > SETTINGS_FILE_BYTES:
        file.doubt(
            "data files read as text",
            f"Reading {file.name} as plain text, since no field of it holds the text. "
            "If it has a list of records, name a field with --text-field; or --exclude the file.",
        )
    return None
