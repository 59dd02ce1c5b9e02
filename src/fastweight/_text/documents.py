"""Reads files, folders and standard input as a stream of documents."""

import contextlib
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fastweight._errors import InputError
from fastweight._text import fields
from fastweight._text.compression import CHUNK_BYTES, read_chunks
from fastweight._text.decoding import Findings, decode
from fastweight._text.fields import FieldPath, Record
from fastweight._text.formats.json_records import (
    first_object,
    is_array_of_objects,
    is_json_lines,
    read_at_least,
    read_json_lines,
    read_json_values,
)
from fastweight._text.formats.tables import read_parquet, read_table
from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import BinaryError, SkipLog, Skipped, UnreadableError, printable
from fastweight._text.walk import DATA_SUFFIXES, STDIN, Setting, Source, find_sources, format_suffix

__all__ = ["Document", "ReadOptions", "Skipped", "read_documents", "read_source"]

SAMPLE_RECORDS = 200
_READ_ERRORS = (OSError, UnreadableError)
_ARCHIVE_SUFFIXES = (".tar", ".tgz", ".zip", ".7z")


@dataclass(frozen=True)
class Document:
    """A text file, or one record of a data file. It is never empty."""

    name: str
    _read: Callable[[], Iterable[str]]
    is_pipe: bool = False

    def pieces(self) -> Iterator[str]:
        """The text, in pieces. That of a pipe can be read only once, and comes as it arrives."""
        return iter(self._read())


def read_documents(
    paths: Sequence[str | Path], options: ReadOptions, skipped: list[Skipped]
) -> Iterator[Document]:
    """Yield the documents under `paths`, adding what cannot be read to `skipped`.

    If most of the input was lost, InputError is raised after the last document.
    """
    skip_log = SkipLog(skipped, options.strict)
    for source in find_sources(paths, options, skip_log):
        yield from read_source(source, options, skip_log)
    skip_log.close()


def read_source(source: Source, options: ReadOptions, skip_log: SkipLog) -> Iterator[Document]:
    reader = _SourceReader(source, options, skip_log)
    try:
        yield from reader.documents()
    except _READ_ERRORS as error:
        reader.give_up(error)


class _SourceReader:
    def __init__(self, source: Source, options: ReadOptions, skip_log: SkipLog) -> None:
        self._source, self._options, self._skip_log = source, options, skip_log
        self._path = source.path
        self._name = printable(source.path)
        self._suffix = format_suffix(source.path)
        self._is_pipe = source.times is None
        self._kept = 0
        self._left_out: Counter[str] = Counter()  # Counts only if the file is read as records.
        self._break: UnreadableError | None = None
        self._reported: set[str] = set()  # A file may be read twice, but is reported on once.

    def documents(self) -> Iterator[Document]:
        if self._may_hold_records():
            with contextlib.closing(self._records()) as records:
                sample = self._sample(records)
                if (field := self._choose_field(sample)) is not None:
                    self._left_out["empty"] += not sample
                    self._skip_log.left_out += self._left_out
                    yield from self._record_documents(itertools.chain(sample, records), field)
                    if self._break:
                        raise self._break
                    return
        yield from self._text_document()

    def give_up(self, error: Exception) -> None:
        if self._is_first("failure"):
            if self._kept:
                error = UnreadableError(f"{error}; only the text before that was read")
            elif isinstance(error, BinaryError) and self._suffix in _ARCHIVE_SUFFIXES:
                error = BinaryError("an archive; unpack it and give the folder")
            self._skip_log.skip_file(self._path, error, max(self._source.size - self._kept, 1))

    def _is_first(self, report: str) -> bool:
        is_first = report not in self._reported
        self._reported.add(report)
        return is_first

    def _decode(self) -> Generator[str, None, None]:
        findings = Findings()
        with contextlib.ExitStack() as stack:
            is_stdin = self._path == STDIN
            if is_stdin and sys.stdin is None:
                raise InputError("Standard input is closed. Pipe the text in, or name a file.")
            file = sys.stdin.buffer if is_stdin else stack.enter_context(open(self._path, "rb"))
            for piece in decode(read_chunks(file, self._path), self._options, findings):
                if findings.guessed_encoding and self._is_first("encoding"):
                    self._skip_log.notice(
                        "guessed encodings",
                        f"Reading {self._name} as {findings.guessed_encoding}; "
                        "if that guess is wrong, give --encoding.",
                    )
                yield piece
        if findings.replaced and self._is_first("replaced"):
            self._skip_log.skip(
                self._path,
                f"line {findings.first_replaced_line}: undecodable bytes "
                f"({findings.replaced:,} in all), read as U+FFFD",
            )

    def _text_document(self) -> Iterator[Document]:
        pieces = self._decode()
        head = read_at_least(pieces, 1 if self._is_pipe else 2 * CHUNK_BYTES)
        if not head:
            self._skip_log.left_out["empty"] += 1
            return
        self._kept = len(head)
        self._skip_log.kept.add(max(self._source.size, len(head)))
        if self._is_pipe:
            rest = self._until_failure(itertools.chain([head], pieces))
            yield Document(self._name, lambda: rest, is_pipe=True)
        elif len(head) < 2 * CHUNK_BYTES:
            yield Document(self._name, lambda: [head])
        else:
            pieces.close()
            yield Document(self._name, lambda: self._until_failure(self._decode()))

    def _until_failure(self, pieces: Iterator[str]) -> Iterator[str]:
        self._kept = 0
        try:
            for piece in pieces:
                self._kept += len(piece)
                yield piece
        except _READ_ERRORS as error:
            if "failure" not in self._reported:  # A document may be read twice.
                self._skip_log.kept.size -= max(self._source.size - self._kept, 0)
            self.give_up(error)

    def _may_hold_records(self) -> bool:
        if self._options.text_field:
            if self._suffix in DATA_SUFFIXES or self._is_pipe:
                return True
            return self._is_json_lines_by_content(self._options.text_field)
        if self._suffix not in DATA_SUFFIXES or self._is_pipe:
            return False
        if self._source.setting is Setting.SOURCE_TREE and self._suffix != ".parquet":
            if self._suffix != ".json":
                self._note_read_as_text()
            return False
        return True

    def _is_json_lines_by_content(self, wanted: str) -> bool:
        """Logs and dumps hold JSON Lines under any name: "app.log", "RC_2015-01.zst"."""
        if self._source.setting is Setting.SOURCE_TREE:
            return False
        with contextlib.closing(self._decode()) as pieces:
            first = first_object(read_at_least(pieces, 4096))
        is_named = self._source.setting is Setting.NAMED
        if first and (is_named or fields.find_field(fields.string_fields([first]), wanted)):
            self._suffix = ".jsonl"
            return True
        if is_named:
            self._skip_log.notice(
                "files without fields",
                f"Reading {self._name} as plain text; --text-field needs JSON Lines, or a name "
                "that ends in .json, .csv, .tsv or .parquet.",
            )
        return False

    def _records(self) -> Generator[Record, None, None]:
        if self._suffix == ".parquet":
            yield from read_parquet(self._path)
            return
        with contextlib.closing(self._decode()) as decoded:
            head = read_at_least(decoded, 1 if self._is_pipe else 4096)
            pieces = itertools.chain([head], decoded)
            is_json = head.lstrip().startswith(("[", "{"))
            if self._suffix in (".csv", ".tsv") or (self._is_pipe and not is_json):
                yield from read_table(pieces, self._path, self._options.text_field, self._left_out)
            elif is_array_of_objects(head):
                yield from read_json_values(pieces, self._path)
            elif self._suffix in (".jsonl", ".ndjson") or is_json_lines(head):
                yield from read_json_lines(pieces, self._path)
            elif head.lstrip().startswith("[") or self._options.text_field:
                yield from read_json_values(pieces, self._path)

    def _sample(self, records: Iterator[Record]) -> list[Record]:
        """The first records: as many as it takes to choose a field, so that a pipe stays live."""
        wanted = self._options.text_field
        sample: list[Record] = []
        size = 0
        try:
            for record in records:
                sample.append(record)
                size += record.size
                found = wanted and fields.find_field(fields.string_fields([record.value]), wanted)
                if found or len(sample) == SAMPLE_RECORDS or size > 16 * CHUNK_BYTES:
                    break
        except UnreadableError as error:
            # A settings file that starts like an array, but has comments, say, is still text.
            if self._suffix == ".json" and self._source.setting in _AMONG_OTHER_FILES:
                return []
            if not sample:
                raise
            self._break = error  # The records before it are good.
        return sample

    def _choose_field(self, sample: list[Record]) -> FieldPath | None:
        """None means that the file is not one of records."""
        wanted, setting = self._options.text_field, self._source.setting
        found = fields.string_fields(record.value for record in sample if not record.problem)
        if self._suffix == ".json":
            if not wanted and (not found or (len(sample) == 1 and self._is_lone_object())):
                if setting not in _AMONG_OTHER_FILES:
                    self._note_read_as_text()
                return None
        elif all(record.problem for record in sample):
            return (wanted or "text",)  # Any there are will be listed as malformed.
        field = fields.find_field(found, wanted) if wanted else fields.guess_field(found)
        if field is not None:
            # An odd name may be the first row of a table that has no header.
            if not wanted and field and (len(found) > 1 or not fields.is_usual(field)):
                name = ".".join(field)
                self._skip_log.notice("guessed fields", f"Reading field {name!r} of {self._name}.")
            return field
        if not sample and not self._is_pipe:
            return None
        problem = f"has no field {wanted!r}" if wanted else "has no one obvious text field"
        problem += f" (candidates: {fields.list_fields(found)})"
        if setting is Setting.NAMED or (setting is Setting.EXPORT and found and not wanted):
            cure = "Choose one with --text-field." if found else _NO_CANDIDATES
            raise InputError(f"{self._name} {problem}. {cure}")
        if self._suffix == ".parquet" or (setting is Setting.EXPORT and wanted):
            raise UnreadableError(problem)
        self._note_read_as_text()
        return None

    def _is_lone_object(self) -> bool:
        with contextlib.closing(self._decode()) as pieces:
            return not read_at_least(pieces, 4096).lstrip().startswith("[")

    def _note_read_as_text(self) -> None:
        self._skip_log.notice(
            "data files read as text",
            f"Reading {self._name} as plain text; to read its records, give their --text-field.",
        )

    def _record_documents(self, records: Iterator[Record], field: FieldPath) -> Iterator[Document]:
        for place, value, size, problem in records:
            text = fields.get_field(value, field)
            if problem := problem or _problem_with(text, field):
                self._skip_log.skip_record(self._path, f"{place}: {problem}", size)
                continue
            if len(text) > fields.MAX_RECORD_CHARS:
                raise fields.record_too_large(self._path, place)
            if not text:
                self._skip_log.left_out["empty"] += 1
                continue
            if not self._options.raw:
                text = text.replace("\r\n", "\n").replace("\r", "\n")
            self._kept += max(size, len(text))
            self._skip_log.kept.add(max(size, len(text)))
            yield _record_document(f"{self._name}:{place.split()[1]}", text)


_AMONG_OTHER_FILES = (Setting.NOTES, Setting.SOURCE_TREE)
_NO_CANDIDATES = (
    "A field must hold a string, and lists inside a record are not searched. Make each item a "
    "record, as `jq -c '.data[]'` does, or pipe the file to - to read it as plain text."
)


def _record_document(name: str, text: str) -> Document:
    return Document(name, lambda: [text])


def _problem_with(text: object, field: FieldPath) -> str | None:
    if not isinstance(text, str):
        return f"no text in field {'.'.join(field)!r}" if field else "not a string"
    try:
        text.encode()
    except UnicodeEncodeError:
        return "half of a surrogate pair in the text"
    return None
