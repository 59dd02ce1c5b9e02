"""The text that a model is asked to read: paths, or strings."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TypedDict

from fastweight._api.locate import StrPath
from fastweight._data.corpus import Document, ReadOptions, Skipped, read_documents
from fastweight._errors import InputError

Paths = StrPath | Iterable[StrPath]
Texts = str | Iterable[str]


class Reading(TypedDict, total=False):
    """How files are read. Each is the command line's flag of the same name."""

    include: Sequence[str]
    exclude: Sequence[str]
    text_field: str | None
    encoding: str | None
    raw: bool
    strict: bool


def as_tuple(texts: Texts) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


class Sources:
    def __init__(self, paths: Paths, text: Texts | None, reading: Reading) -> None:
        several = [paths] if isinstance(paths, str | os.PathLike) else paths
        self._paths = [os.fspath(path) for path in several]
        if bool(self._paths) == (text is not None):
            raise InputError("Give either paths to read, or text=.")
        self._texts = [text] if isinstance(text, str) else text
        globs = {name: as_tuple(reading.get(name, ())) for name in ("include", "exclude")}  # type: ignore[arg-type]
        self._options = ReadOptions(**{**reading, **globs})  # type: ignore[arg-type]
        self.skipped: list[Skipped] = []
        self.live = any(not (os.path.isfile(each) or os.path.isdir(each)) for each in self._paths)
        """Whether some of it comes through a pipe, whose writer may be waiting for an answer."""

    def documents(self) -> Iterator[Document]:
        if self._texts is None:
            return read_documents(self._paths, self._options, self.skipped)
        return (_document(f"text {n}", text) for n, text in enumerate(self._texts, 1) if text)


def _document(name: str, text: str) -> Document:
    return Document(name, lambda: [text])
