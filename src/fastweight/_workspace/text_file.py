"""The text of a file, with the hashes by which its lines and names are found again."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import numpy.typing as npt

from fastweight._text.names import NAME

Hashes = npt.NDArray[np.int64]


@dataclasses.dataclass(frozen=True, eq=False)
class TextFile:
    """A file that has not changed stays the same object."""

    text: str

    @functools.cached_property
    def lines(self) -> Hashes:
        """In order. They are the same in every process, whatever a line's indentation."""
        lines = self.text.encode(errors="replace").split(b"\n")
        return np.fromiter(map(zlib.crc32, map(bytes.strip, lines)), np.int64)

    @functools.cached_property
    def names(self) -> Hashes:
        """Python's own hash of each distinct one."""
        return np.fromiter(map(hash, set(NAME.findall(self.text))), np.int64)


Files = Mapping[str, TextFile]
"""By their paths."""


def joined(hashes: Iterable[Hashes]) -> Hashes:
    return np.concatenate([np.empty(0, np.int64), *hashes])


def size_of(files: Files) -> int:
    return sum(len(file.text) for file in files.values())
