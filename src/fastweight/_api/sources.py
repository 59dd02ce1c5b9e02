"""The text that a model is asked to read: paths, or strings."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from fastweight._errors import InputError
from fastweight._files import expand_home
from fastweight._model.network import Conventions
from fastweight._progress import log
from fastweight._storage.model_paths import StrPath
from fastweight._text.credentials import blank
from fastweight._text.documents import Document, ReadOptions, Skipped, read_documents
from fastweight._text.source import STDIN

Paths = StrPath | Iterable[StrPath]
Texts = str | Iterable[str]
_REPEATABLE = ("include", "exclude", "as_text", "text_field")


class Reading(TypedDict, total=False):
    """How files are read. Each is the command line's flag of the same name."""

    include: Sequence[str]
    exclude: Sequence[str]
    as_text: Sequence[str]
    text_field: str | Sequence[str] | None
    separator: str | None
    encoding: str | None
    raw: bool
    strict: bool


def as_tuple(texts: Texts) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    """Python's own message would name the private class that the keywords are passed on to."""
    for name in given:
        if name not in known:
            raise TypeError(f"There is no argument {name!r}. There are {', '.join(known)}.")


class Sources:
    def __init__(
        self,
        paths: Paths,
        text: Texts | None,
        reading: Reading,
        output: Path | None = None,
        *,
        keep_secrets: bool = True,
        is_log: bool = False,
    ) -> None:
        """`output` is a file that the command writes, and that an earlier run may have left.

        Text that is only scored keeps its secrets, since no model or memory will hold it.
        """
        check_keywords(reading, Reading.__annotations__)
        several = [paths] if isinstance(paths, str | os.PathLike) else paths
        self._paths = [expand_home(path) for path in several]
        if bool(self._paths) == (text is not None):
            raise InputError("Give either paths to read, or text=.")
        for path in self._paths:
            _check_exists(path)
        self._texts = [text] if isinstance(text, str | bytes) else text
        self._output = output
        lists = {name: as_tuple(reading.get(name) or ()) for name in _REPEATABLE}  # type: ignore[arg-type]
        self.options = ReadOptions(**{**reading, **lists}, keep_secrets=keep_secrets, is_log=is_log)  # type: ignore[arg-type]
        self._is_raw_given = "raw" in reading
        self.skipped: list[Skipped] = []
        self.live = any(not (os.path.isfile(each) or os.path.isdir(each)) for each in self._paths)
        """Whether some of it comes through a pipe, whose writer may be waiting for an answer."""

    def documents(self, conventions: Conventions) -> Iterator[Document]:
        """As a network with these conventions reads them, unless the options say otherwise."""
        options = self.options
        if not self._is_raw_given:
            options = dataclasses.replace(options, raw=conventions.keeps_line_ends)
        if self._texts is None:
            for document in read_documents(self._paths, options, self.skipped):
                if self._is_output(document.name):
                    log.info("Left out %s, which this command writes.", document.name)
                else:
                    yield document
            return
        for number, text in enumerate(self._texts, 1):
            if not isinstance(text, str):
                raise InputError(f"Text {number} is {type(text).__name__}. Give only strings.")
            name, kept = f"text {number}", text if options.keep_secrets else blank(text)
            if kept != text:
                log.info("Blanked the secrets in %s.", name)
            if kept:
                yield text_document(name, kept)

    def _is_output(self, name: str) -> bool:
        output = self._output
        if output is None or not name.endswith(output.name):
            return False
        return os.path.realpath(name) == os.path.realpath(output)


def _check_exists(path: str) -> None:
    """A slip should show at once, and not after the rate is chosen or a limit is calibrated."""
    try:
        if path != STDIN:
            os.stat(path)
    except OSError as error:
        hint = " In Python, give text itself as text=." if " " in path else ""
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.{hint}") from error


def text_document(name: str, text: str) -> Document:
    return Document(name, lambda: [text])
