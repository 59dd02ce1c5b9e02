"""Keeps account of what was read and what was not, and says so without flooding the terminal."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fastweight._errors import InputError
from fastweight._progress import log
from fastweight._text.wording import counted, in_units, printable, such_as

MAX_LOGGED = 10
MAX_LISTED_RECORDS = 1000
EXCERPT_CHARS = 240
_KINDS_SHOWN = 4
_SHORT_EXCERPT_CHARS = 70


class UnreadableError(Exception):
    """A file cannot be read any further. The message is the reason."""


class BinaryError(UnreadableError):
    """A file holds something other than text."""


class MissingExtraError(BinaryError):
    """A file's format needs libraries that are not installed."""


@contextlib.contextmanager
def needs_documents_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            "needs the documents extra: pip install 'fastweight[documents]'"
        ) from error


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass
class Amount:
    count: int = 0
    size: int = 0

    def add(self, size: int) -> None:
        self.count += 1
        self.size += size


class FileKind(NamedTuple):
    is_validation: bool
    format: str
    field_names: str
    encoding: str
    """Empty for a format that has none."""


@dataclass
class Tally:
    first_path: str
    first_text: str
    files: int = 0
    bytes: int = 0
    documents: int = 0


class Inventory(dict[FileKind, Tally]):
    """What was read, by format, field and encoding."""

    def add_file(self, kind: FileKind, path: str, size: int, text: str) -> Tally:
        if kind not in self:
            self[kind] = Tally(printable(path), text[:EXCERPT_CHARS])
        tally = self[kind]
        tally.files += 1
        tally.bytes += size
        return tally

    def largest_first(self) -> list[tuple[FileKind, Tally]]:
        return sorted(self.items(), key=lambda item: (item[0].is_validation, -item[1].bytes))

    def summary(self, are_all_validation: bool = False) -> list[str]:
        lines = []
        for is_validation in (False, True):
            entries = [x for x in self.largest_first() if x[0].is_validation == is_validation]
            purpose = " to validate on" if is_validation or are_all_validation else ""
            for kind, tally in entries[:_KINDS_SHOWN]:
                size = f", {in_units(tally.bytes)}" if tally.bytes else ""
                fields = f", from {kind.field_names}" if kind.field_names else ""
                encoding = f" in {kind.encoding}" if kind.encoding else ""
                lines.append(
                    f"Read{purpose}: {counted(tally.files, 'file')} of {kind.format}{encoding}"
                    f"{size}{fields}: {tally.first_text[:_SHORT_EXCERPT_CHARS]!r}"
                )
            if others := sum(tally.files for _, tally in entries[_KINDS_SHOWN:]):
                lines.append(f"Read{purpose}: {counted(others, 'file')} of other kinds.")
        return lines


def tell(summary: list[str]) -> None:
    for line in summary:
        log.info("%s", line)


class SkipLog:
    def __init__(self, skipped: list[Skipped], strict: bool) -> None:
        self.kept = Amount()
        self.left_out: Counter[str] = Counter()
        """What a rule passed over on purpose, by rule. These are not losses."""
        self.first_left_out: dict[str, str] = {}
        self.blanked: Counter[str] = Counter()
        """How many secrets were blanked in each file."""
        self.inventory = Inventory()
        self._binary, self._damaged, self._bad_records = Amount(), Amount(), Amount()
        self._bad_records_by_file: Counter[str] = Counter()
        self._skipped = skipped
        self._first: Skipped | None = None
        self._strict = strict
        self._logged: Counter[str] = Counter()

    def leave_out(self, rule: str, path: str, count: int = 1) -> None:
        self.left_out[rule] += count
        self.first_left_out.setdefault(rule, path)

    def doubt(self, topic: str, message: str) -> None:
        self.notice(topic, message, logging.WARNING)

    def notice(self, topic: str, message: str, level: int = logging.INFO) -> None:
        self._logged[topic] += 1
        if self._logged[topic] <= MAX_LOGGED:
            log.log(level, "%s", printable(message))

    def skip_file(self, path: str, error: Exception, size: int) -> None:
        (self._binary if isinstance(error, BinaryError) else self._damaged).add(size)
        self.skip(path, getattr(error, "strerror", None) or str(error))

    def skip_record(self, path: str, reason: str, size: int) -> None:
        self._bad_records.add(size)
        self._bad_records_by_file[path] += 1
        if self._bad_records_by_file[path] <= MAX_LISTED_RECORDS:
            self.skip(path, reason)

    def skip(self, path: str, reason: str) -> None:
        entry = Skipped(printable(path), printable(reason))
        if self._strict:
            raise InputError(
                f"{entry.path}: {entry.reason}. Fix or --exclude it, or leave out --strict."
            )
        self._first = self._first or entry
        self._skipped.append(entry)
        self.doubt("skips", f"Skipped {entry.path}: {entry.reason}")

    def close(self) -> None:
        """Sum up, and refuse input of which most was lost."""
        for path, count in self._bad_records_by_file.items():
            if count > MAX_LISTED_RECORDS:
                self.skip(path, f"{count - MAX_LISTED_RECORDS:,} more malformed records")
        if self._first and self._lost_most():
            raise InputError(
                "Most of the input could not be read: "
                f"kept {counted(self.kept.count, 'document')}, "
                f"but lost {counted(self._binary.count + self._damaged.count, 'file')} and "
                f"{counted(self._bad_records.count, 'record')}, such as {self._first.path} "
                f"({self._first.reason}). Fix them, or choose the text with --include, "
                "--exclude, --text-field or --encoding."
            )
        for topic, count in self._logged.items():
            if count > MAX_LOGGED:
                log.info("%s more %s are not shown.", f"{count - MAX_LOGGED:,}", topic)

    def left_out_summary(self) -> list[str]:
        lines = [f"Left out: {self.describe_left_out()}."] if self.left_out else []
        if self.blanked:
            first, files = next(iter(self.blanked)), len(self.blanked)
            lines.append(
                f"Blanked: {counted(self.blanked.total(), 'secret')} in {counted(files, 'file')} "
                f"{such_as(files, first)}."
            )
        return lines

    def describe_left_out(self) -> str:
        return ", ".join(
            f"{count:,} {rule} {such_as(count, self.first_left_out[rule])}"
            for rule, count in sorted(self.left_out.items())
        )

    def _lost_most(self) -> bool:
        losses = (self._binary, self._damaged, self._bad_records)
        # One large picture, or many small ones, should not stop a repository from being read.
        outnumbered = sum(loss.count for loss in losses) > self.kept.count
        outweighed = sum(loss.size for loss in losses) > self.kept.size
        return (
            (outnumbered and outweighed)
            or self._damaged.size + self._bad_records.size > self.kept.size
            or max(self._damaged.count, self._bad_records.count) > self.kept.count
        )
