"""How a corpus is to be read."""

import codecs
from dataclasses import dataclass

from fastweight._errors import InputError


@dataclass(frozen=True)
class ReadOptions:
    include: tuple[str, ...] = ()
    """In folders, read only the files that match one of these .gitignore-style globs."""
    exclude: tuple[str, ...] = ()
    text_field: str | None = None
    """The field or column of each record that holds its text; dots reach into nested objects."""
    encoding: str | None = None
    raw: bool = False
    """Keep CRLF and CR rather than turning them into LF."""
    strict: bool = False
    """Stop at the first file or record that would be skipped."""

    def __post_init__(self) -> None:
        if self.encoding is None:
            return
        try:
            "a".encode(self.encoding)  # Unlike a look-up, this also refuses codecs such as "hex".
            codecs.getincrementaldecoder(self.encoding)
        except (LookupError, ValueError) as error:
            raise InputError(
                f"Unknown --encoding {self.encoding!r}. Try utf-8, utf-16, cp1252 or shift-jis."
            ) from error
