"""Decides from a data file's first records which fields are its text, or that it has none."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fastweight._errors import InputError
from fastweight._text import fields
from fastweight._text.credentials import blank
from fastweight._text.fields import Fields, Samples
from fastweight._text.formats.columnar import read_columnar
from fastweight._text.formats.json_files import open_json, parse_json, read_json_lines
from fastweight._text.formats.tables import read_table
from fastweight._text.records import Record
from fastweight._text.skip_log import UnreadableError
from fastweight._text.source import COLUMNAR_FORMATS, DATA_FORMATS, SourceFile, read_at_least
from fastweight._text.wording import for_the_shell

SAMPLE_RECORDS, SAMPLE_CHARS = 200, 16 << 20
SETTINGS_FILE_BYTES = 64 << 10
"""Nobody needs to be told that a JSON file as small as this, in a folder, is read as text."""
_TIME_NAMES = {"ts", "time", "timestamp", "@timestamp", "@t", "asctime", "datetime", "time_local"}
_LEVEL_NAMES = {"level", "lvl", "@l", "levelname", "level_name", "loglevel", "severity"}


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
    if not wanted and _is_json_log(file, head):
        return None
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


def _is_json_log(file: SourceFile, head: str) -> bool:
    """In a log the level and the status matter as much as the message, so its lines stay whole."""
    first, _ = parse_json(head.lstrip().partition("\n")[0])
    if not isinstance(first, dict):
        return False
    if file.options.is_log:
        return True
    names = {fields.fold(name).rpartition(".")[2] for name in first}
    has_status = isinstance(first.get("status"), int)
    has_level = str(first.get("level")).lower() in ("debug", "info", "warn", "warning", "error")
    if not (has_level or (names & _TIME_NAMES and (names & _LEVEL_NAMES or has_status))):
        return False
    file.notice("JSON logs", f"Reading {file.name} as a log. For one field, give --text-field.")
    return True


def _is_json_lines_by_content(file: SourceFile) -> bool:
    """Logs and dumps hold JSON Lines under any name: "app.log", "RC_2015-01.zst"."""
    first, _ = parse_json(read_at_least(file.text(), 4096).lstrip().partition("\n")[0])
    is_named = file.source.is_named
    if first and isinstance(first, dict):
        samples, wanted = fields.sample_fields([first]), file.options.text_fields
        return is_named or any(fields.find_field(samples, name) for name in wanted)
    if is_named:
        file.notice(
            "files without fields",
            f"Reading {file.name} as plain text; --text-field needs JSON Lines, or a name that "
            "ends in .json, .csv, .tsv, .parquet or .arrow.",
        )
    return False


class _Sample:
    """The first records: as many as it takes to choose, so that a pipe stays live."""

    def __init__(self, records: Iterator[Record], wanted: tuple[str, ...]) -> None:
        self.first: list[Record] = []
        self.size, self._rest = 0, records
        self.damage: UnreadableError | None = None
        try:
            self._take(set(wanted))
        except UnreadableError as error:
            self.damage = error  # The records before it are good.
        self.values = [record.value for record in self.first if not record.problem]
        self.texts = fields.sample_fields(self.values)

    def _take(self, missing: set[str]) -> None:
        for record in self._rest:
            self.first.append(record)
            self.size += record.size
            if missing and not record.problem:
                found = fields.sample_fields([record.value])
                missing = {name for name in missing if fields.find_field(found, name) is None}
                if not missing:
                    return
            if len(self.first) == SAMPLE_RECORDS or self.size > SAMPLE_CHARS:
                return

    def all_records(self) -> Iterator[Record]:
        yield from self.first
        if self.damage:
            raise self.damage
        yield from self._rest


def _choose_fields(
    file: SourceFile,
    records: Iterator[Record],
    wanted: tuple[str, ...],
    is_from_one_object: bool = False,
) -> DataFile | None:
    sample, format = _Sample(records, wanted), DATA_FORMATS.get(file.suffix, "records")
    texts = sample.texts
    chosen = _find_wanted(texts, sample.values, wanted) if wanted else fields.guess_fields(texts)
    if file.suffix == ".json" and _is_settings(file, sample, chosen, is_from_one_object):
        return _read_as_text(file)
    if not sample.values:  # What there is will be listed as damaged.
        return DataFile(format, sample.all_records())
    if chosen:
        present = tuple(path for path in chosen if wanted or path in texts)
        if not wanted:
            _report_guess(file, texts, present)
        return DataFile(format, sample.all_records(), chosen, fields.list_fields(present))
    if fields.prose_fields(texts) or file.source.is_named or file.suffix in COLUMNAR_FORMATS:
        raise _no_field(file, texts, wanted)
    return _read_as_text(file)


def _is_settings(
    file: SourceFile, sample: _Sample, chosen: Fields | None, is_from_one_object: bool
) -> bool:
    """Projects keep their settings in JSON, and those are text like the rest of the project."""
    source, texts, wanted = file.source, sample.texts, file.options.text_fields
    has_no_strings = sample.values and not texts
    if source.is_named and (wanted or not (is_from_one_object or has_no_strings)):
        return False
    if not sample.values:
        return bool(sample.first or sample.damage)
    if chosen and (wanted or fields.is_known(texts, chosen)):
        return False
    is_one_record = is_from_one_object and len(sample.values) == 1
    if not (prose := fields.prose_fields(texts)) or (is_one_record and not chosen):
        return True
    if wanted or source.is_named or (chosen and source.size > SETTINGS_FILE_BYTES):
        return False
    # Settings may have labels and descriptions, but those are short, and the lesser part.
    is_minor = 2 * fields.size(texts, prose) < sample.size
    return is_minor and all(fields.is_slight(texts[path]) for path in prose)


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
        flags = " ".join(f"--text-field {for_the_shell(blank('.'.join(path)))}" for path in prose)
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
