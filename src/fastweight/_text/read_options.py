"""How a corpus is to be read."""

import codecs
from dataclasses import dataclass, fields

from fastweight._errors import InputError

TRAIN, VALIDATION = "train", "validation"


@dataclass(frozen=True)
class ReadOptions:
    include: tuple[str, ...] = ()
    """In folders, read only the files that match one of these .gitignore-style globs."""
    exclude: tuple[str, ...] = ()
    as_text: tuple[str, ...] = ()
    """Read the files that match as plain text, whatever their format."""
    text_field: str | tuple[str, ...] | None = None
    """The fields or columns that hold a record's text; dots reach into nested objects."""
    separator: str | None = None
    """In plain text, a line that is only this ends a document."""
    encoding: str | None = None
    raw: bool = False
    """Keep CRLF and CR rather than turning them into LF."""
    strict: bool = False
    """Stop at the first file or record that would be skipped."""
    keep_secrets: bool = False
    """Read the files that hold secrets, and blank none in other text."""
    splits: tuple[str, ...] | None = None
    """Those to read of a data set. With None, a data set is a folder like any other."""
    is_log: bool = False
    """Whether the files are known to be logs, whatever their names."""

    @property
    def text_fields(self) -> tuple[str, ...]:
        names = self.text_field or ()
        return (names,) if isinstance(names, str) else tuple(names)

    def __post_init__(self) -> None:
        if self.separator is not None and len(self.separator.strip().splitlines()) != 1:
            raise InputError(
                f"--separator cannot be {self.separator!r}. Give the text of one line, such as ---."
            )
        if self.encoding is None:
            return
        try:
            "a".encode(self.encoding)  # Unlike a look-up, this also refuses codecs such as "hex".
            codecs.getincrementaldecoder(self.encoding)
        except (LookupError, ValueError) as error:
            raise InputError(
                f"Unknown --encoding {self.encoding!r}. Try utf-8, utf-16, cp1252 or shift-jis."
            ) from error


FLAGS = tuple(field.name for field in fields(ReadOptions) if field.name not in ("splits", "is_log"))
"""The options that users set."""
