"""Reads files, folders, archives and standard input as a stream of documents."""

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fastweight._errors import InputError
from fastweight._text import credentials, fields, records
from fastweight._text.archives import ARCHIVE_SUFFIXES, members
from fastweight._text.compression import CHUNK_BYTES, SUFFIXES
from fastweight._text.data_files import DataFile, open_data_file
from fastweight._text.formats import mail
from fastweight._text.formats.document_formats import DOCUMENT_FORMATS, find_document_format
from fastweight._text.read_options import ReadOptions
from fastweight._text.records import read_separated, suggest_separator
from fastweight._text.selection import GENERATED, has_generated_name, has_generated_start
from fastweight._text.skip_log import (
    BinaryError,
    FileKind,
    MissingExtraError,
    SkipLog,
    Skipped,
    Tally,
    UnreadableError,
    tell,
)
from fastweight._text.source import (
    DATA_FORMATS,
    PLAIN_TEXT,
    Source,
    SourceFile,
    format_suffix,
    read_at_least,
)
from fastweight._text.walk import find_sources

__all__ = ["Document", "ReadOptions", "Skipped", "read_documents", "read_source"]

EMPTY = "empty"
_READ_ERRORS = (OSError, UnreadableError)
_CURES = {
    **dict.fromkeys((".7z", ".rar"), "an archive; unpack it and give the folder"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet; save it as CSV"),
    **dict.fromkeys((".doc", ".odt"), "a word processor's file; save it as .docx"),
}


@dataclass(frozen=True)
class Document:
    """A text file, or one record of a data file. It is never empty."""

    name: str
    _read: Callable[[], Iterable[str]]
    is_pipe: bool = False
    is_validation: bool = False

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
    sources = find_sources(paths, options, skip_log)
    for source in sources:
        _refuse_if_it_expands_too_much(source, skip_log)
    for source in sources:
        yield from read_source(source, options, skip_log)
    skip_log.close()
    tell(skip_log.left_out_summary())


def _refuse_if_it_expands_too_much(source: Source, skip_log: SkipLog) -> None:
    """A model would take hours to read as far as the limit. Unpacking takes a second."""
    file = SourceFile(source, ReadOptions(), skip_log)
    with contextlib.suppress(*_READ_ERRORS):  # The real reading lists those.
        if not file.is_pipe and file.is_compressed():
            for _ in file.chunks():
                pass


def read_source(source: Source, options: ReadOptions, skip_log: SkipLog) -> Iterator[Document]:
    reader = _SourceReader(SourceFile(source, options, skip_log))
    try:
        yield from reader.documents()
    except _READ_ERRORS as error:
        reader.give_up(error)


def format_by_name(source: Source) -> str:
    """What a file will be read as, unless its content says otherwise."""
    suffix = format_suffix(source.path)
    if suffix in ARCHIVE_SUFFIXES:
        return "archive"
    if suffix in DOCUMENT_FORMATS and not source.as_text:
        return DOCUMENT_FORMATS[suffix].name
    return PLAIN_TEXT if source.as_text else DATA_FORMATS.get(suffix, PLAIN_TEXT)


class _SourceReader:
    def __init__(self, file: SourceFile) -> None:
        self._file, self._source, self._skip_log = file, file.source, file.skip_log
        self._kept = self._blanked = 0

    def documents(self) -> Iterator[Document]:
        file = self._file
        if file.suffix in ARCHIVE_SUFFIXES:
            return self._archive_documents()
        if self._source.as_text:
            return self._text_documents()
        if format := find_document_format(file):
            return self._record_documents(DataFile(format.name, format.read(file)))
        data = open_data_file(file)
        return self._record_documents(data) if data else self._text_documents()

    def give_up(self, error: Exception) -> None:
        file, size = self._file, self._source.size
        if isinstance(error, MissingExtraError) and self._source.is_named:
            raise InputError(f"{file.name} {error}") from error
        if file.is_first("failure"):
            if self._kept:
                error = UnreadableError(f"{error}; only the text before that was read")
            elif isinstance(error, BinaryError) and file.suffix in _CURES:
                error = BinaryError(_CURES[file.suffix])
            self._skip_log.skip_file(self._source.path, error, max(size - self._kept, 1))

    def _archive_documents(self) -> Iterator[Document]:
        if not self._source.is_named:
            next(self._file.chunks(), None)  # A Git LFS pointer stops the command here too.
            raise BinaryError("an archive, which is read only if you name it on the command line")
        for member in members(self._file):
            if member.path.lower().endswith(SUFFIXES):
                _refuse_if_it_expands_too_much(member, self._skip_log)
            yield from read_source(member, self._file.options, self._skip_log)
            self._kept += member.size

    def _text_documents(self) -> Iterator[Document]:
        file, source = self._file, self._source
        pieces = self._text()
        head = read_at_least(pieces, 1 if file.is_pipe else 2 * CHUNK_BYTES)
        if rule := self._rule_against(head):
            self._skip_log.leave_out(rule, source.path)
            self._skip_log.blanked.pop(source.path, None)
            return
        if not (source.as_text or file.is_pipe) and mail.starts_as_thunderbird(head):
            self._blanked = 0
            yield from self._record_documents(DataFile("mail", mail.read_mbox(file)))
            return
        whole = itertools.chain([head], pieces)
        if separator := file.options.separator:
            separated = read_separated(whole, separator.strip(), file.name)
            yield from self._record_documents(DataFile(PLAIN_TEXT, separated))
            return
        suggest_separator(head, file)
        self._kept = len(head)
        self._skip_log.kept.add(max(source.size, len(head)))
        self._count_file(PLAIN_TEXT, "", head).documents += 1
        if file.is_pipe:
            rest = self._until_failure(whole)
            yield Document(file.name, lambda: rest, is_pipe=True)
        elif len(head) < 2 * CHUNK_BYTES:
            yield self._document(file.name, head)
        else:
            pieces.close()
            yield Document(
                file.name,
                lambda: self._until_failure(self._text()),
                is_validation=source.is_validation,
            )

    def _text(self) -> Generator[str, None, None]:
        if self._file.options.keep_secrets:
            return self._file.text()
        self._blanked = 0
        return credentials.blank_stream(self._file.text(), self._count_secret)

    def _count_secret(self) -> None:
        self._blanked += 1
        counts, path = self._skip_log.blanked, self._source.path
        counts[path] = max(counts[path], self._blanked)  # A document may be read twice.

    def _rule_against(self, head: str) -> str | None:
        file, source = self._file, self._source
        if not head:
            return EMPTY
        if not (file.options.keep_secrets or file.is_pipe) and credentials.has_secret_start(head):
            return credentials.HOLDING_SECRETS
        if source.is_named:
            return None
        is_generated = has_generated_start(head, file.suffix)
        if not source.is_included:
            return GENERATED if is_generated else None
        if is_generated or has_generated_name(os.path.basename(source.path)):
            file.notice(
                "generated files", f"{file.name} looks generated, but --include asks for it."
            )
        return None

    def _until_failure(self, pieces: Iterator[str]) -> Iterator[str]:
        self._kept = 0
        try:
            for piece in pieces:
                self._kept += len(piece)
                yield piece
        except _READ_ERRORS as error:
            if self._file.is_first("unread part"):  # A document may be read twice.
                self._skip_log.kept.size -= max(self._source.size - self._kept, 0)
            self.give_up(error)

    def _record_documents(self, data: DataFile) -> Iterator[Document]:
        file, path, skip_log = self._file, self._source.path, self._skip_log
        tally, is_empty, names = None, True, data.field_names
        if not file.options.keep_secrets and credentials.has_secret_field(names):
            skip_log.leave_out(credentials.HOLDING_SECRETS, path)
            return
        for place, value, size, problem in data.records:
            is_empty = False
            text = None if problem else fields.text_of(value, data.fields)
            if text is None or (problem := _problem_with(text)):
                problem = problem or (f"no text in field {names}" if names else "not text")
                skip_log.skip_record(path, f"{place}: {problem}" if place else problem, size)
                continue
            if len(text) > records.MAX_RECORD_CHARS:
                raise records.record_too_large(path, place)
            if not text:
                skip_log.leave_out(EMPTY, path)
                continue
            if "\r" in text and not file.options.raw:
                text = text.replace("\r\n", "\n").replace("\r", "\n")
            if not file.options.keep_secrets:
                text = credentials.blank(text, self._count_secret)
            size = max(size, len(text))
            self._kept += size
            skip_log.kept.add(size)
            tally = tally or self._count_file(data.format, names, text)
            tally.documents += 1
            yield self._document(f"{file.name}:{place.split()[1]}" if place else file.name, text)
        if is_empty:
            skip_log.leave_out(EMPTY, path)
        for rule, count in file.left_out.items():
            skip_log.leave_out(rule, path, count)

    def _count_file(self, format: str, field_names: str, first_text: str) -> Tally:
        source = self._source
        kind = FileKind(source.is_validation, format, field_names, self._file.encoding or "")
        return self._skip_log.inventory.add_file(kind, source.path, source.size, first_text)

    def _document(self, name: str, text: str) -> Document:
        return Document(name, lambda: [text], False, self._source.is_validation)


def _problem_with(text: str) -> str | None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return "half of a surrogate pair in the text"
    return None
