"""A file that is to be read: on disk, in an archive, or a pipe."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastweight._text import compression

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
    return os.path.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix
