"""A file that is to be read: on disk, in an archive, or a pipe. It opens as bytes or as text."""

import contextlib
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import IO, NamedTuple

from fastweight._errors import InputError
from fastweight._text import compression
from fastweight._text.compression import SUFFIXES, chunks_of, decompressed, expands_too_much
from fastweight._text.decoding import Findings, decode
from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import SkipLog
from fastweight._text.wording import printable

STDIN = "-"
PLAIN_TEXT = "plain text"
COLUMNAR_FORMATS = {".parquet": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}
DATA_FORMATS = {
    **COLUMNAR_FORMATS,
    ".json": "JSON",
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".csv": "CSV",
    ".tsv": "TSV",
}
IN_MEMORY_BYTES = 16 * compression.CHUNK_BYTES
_PIPE_BYTES = 64 << 10

_LOG_NAME = re.compile(r"(?:\.log|(?<![^/])(?:syslog|messages))(?:[.-][^/]*)?$", re.I)
_HOLE = re.compile(rb"\0\0\0\0\0\0+")  # Longer than any in UTF-16 or UTF-32.
_LFS_POINTER = re.compile(
    rb"version https://git-lfs\S+\s+(ext-.*\n)*oid sha256:\w+\s+size \d+\s*\Z"
)


class Source(NamedTuple):
    path: str
    size: int = 0
    times: tuple[int, int] | None = None
    """When content and inode last changed, in nanoseconds. None for a pipe: it reads only once."""
    is_named: bool = False
    """Whether the user gave its path, rather than that of a folder or archive around it."""
    is_included: bool = False
    """Whether --include asks for it, even if it is generated."""
    as_text: bool = False
    is_validation: bool = False
    """Whether it is in the validation split of a data set."""
    stored_chunks: Callable[[], Iterator[bytes]] | None = None
    """Reads a member of an archive."""
    max_expansion: float | None = None
    """How many times its size a member may unpack to."""


def format_suffix(path: str) -> str:
    """The suffix in lower case, under any for compression: ".csv" for "A.CSV.gz"."""
    stem, suffix = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if suffix in SUFFIXES else suffix


class SourceFile:
    def __init__(self, source: Source, options: ReadOptions, skip_log: SkipLog) -> None:
        self.source, self.options, self.skip_log = source, options, skip_log
        self.name = printable(source.path)
        self.suffix = format_suffix(source.path)
        self.is_pipe = source.times is None
        self.encoding: str | None = None
        """None until it has been read as text."""
        self.left_out: Counter[str] = Counter()
        """Parts of it, by rule. They count only if it ends up being read as records."""
        self._reported: set[str] = set()

    def is_first(self, report: str) -> bool:
        is_first = report not in self._reported
        self._reported.add(report)
        return is_first

    def notice(self, topic: str, message: str) -> None:
        if self.is_first(topic):
            self.skip_log.notice(topic, message)

    def doubt(self, topic: str, message: str) -> None:
        if self.is_first(topic):
            self.skip_log.doubt(topic, message)

    def chunks(self) -> Iterator[bytes]:
        source, size = self.source, 0
        for chunk in decompressed(self._stored_chunks(), source.path):
            if not size:
                self._refuse_lfs_pointer(chunk)
            size += len(chunk)
            if source.max_expansion and size > source.max_expansion * source.size + 1:
                raise expands_too_much(source.path)
            yield chunk

    def is_compressed(self) -> bool:
        return compression.has_magic(next(self._stored_chunks(), b""))

    def text(self) -> Generator[str, None, None]:
        findings, chunks = Findings(), self.chunks()
        if self.options.is_log or _LOG_NAME.search(self.source.path):
            # A log that was emptied under its writer, or cut off by a crash, has a run of NULs.
            chunks = filter(None, (_HOLE.sub(b"", chunk) for chunk in chunks))
        for piece in decode(chunks, self.options, findings):
            self.encoding = findings.encoding
            if findings.is_guess:
                self.notice(
                    "guessed encodings",
                    f"Reading {self.name} as {findings.encoding}; "
                    "if that guess is wrong, give --encoding.",
                )
            yield piece
        if findings.replaced and self.is_first("replaced"):
            self.skip_log.skip(
                self.source.path,
                f"line {findings.first_replaced_line}: undecodable bytes "
                f"({findings.replaced:,} in all), read as U+FFFD; "
                f"if it is not {findings.encoding}, give --encoding",
            )

    @contextlib.contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """For the formats that are read from their end."""
        source = self.source
        if self.is_pipe or source.stored_chunks or source.path.lower().endswith(SUFFIXES):
            with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as copy:
                for chunk in self.chunks():
                    copy.write(chunk)
                copy.seek(0)
                yield copy
        else:
            with open(source.path, "rb") as file:
                self._refuse_lfs_pointer(file.peek())
                yield file

    def _stored_chunks(self) -> Iterator[bytes]:
        if self.source.stored_chunks:
            yield from self.source.stored_chunks()
        elif self.source.path != STDIN:
            # For a small file, a buffer and room for a whole chunk cost more than the reading.
            step = min(compression.CHUNK_BYTES, max(self.source.size, _PIPE_BYTES))
            with open(self.source.path, "rb", buffering=0) as file:
                while chunk := file.read(step):
                    yield chunk
        elif sys.stdin is None:
            raise InputError("Standard input is closed. Pipe the text in, or name a file.")
        else:
            yield from chunks_of(sys.stdin.buffer)

    def _refuse_lfs_pointer(self, head: bytes) -> None:
        if _LFS_POINTER.match(head):
            raise InputError(
                f"{self.name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
                "repository, or --exclude the files that you do not need."
            )


def read_at_least(pieces: Iterator[str], size: int) -> str:
    parts = []
    while size > 0 and (piece := next(pieces, None)) is not None:
        parts.append(piece)
        size -= len(piece)
    return "".join(parts)
