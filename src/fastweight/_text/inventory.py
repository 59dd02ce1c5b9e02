"""Counts what was read, by format, field and encoding, and says it in a few lines."""

from dataclasses import dataclass
from typing import NamedTuple

from fastweight._text.wording import counted, in_units, printable

PLAIN_TEXT = "plain text"
EXCERPT_CHARS = 240
_KINDS_SHOWN = 4
_SHORT_EXCERPT_CHARS = 70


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
            entries = [each for each in self.largest_first() if each[0][0] == is_validation]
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
