"""A file of token ids, in which every block is checked whenever it is read.

The manifest's SHA-256 of a shard is the authority. The CRC-32 of each block, in a file beside it,
only saves reading the whole shard, so that file may be missing or damaged itself.
"""

import contextlib
import hashlib
import weakref
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from fastweight._errors import FastweightError
from fastweight._files import write_atomic

BLOCK_BYTES = 4096
_SUFFIX = ".crc"


@dataclass(frozen=True)
class Shard:
    """A file of little-endian ids with no header."""

    name: str
    tokens: int
    bytes: int
    documents: int
    segments: int
    sha256: str


def write_shard_file(folder: Path, shard: Shard, data: bytes) -> None:
    path = folder / shard.name
    write_atomic(path.with_suffix(_SUFFIX), _checksum_table(shard, data).tobytes())
    write_atomic(path, data)


def _block_checksums(shard: Shard, data: bytes) -> list[int]:
    seed = zlib.crc32(ascii(shard.sha256).encode())  # So that another shard's table cannot pass.
    view, starts = memoryview(data), range(0, len(data), BLOCK_BYTES)
    return [zlib.crc32(view[start : start + BLOCK_BYTES], seed) for start in starts]


def _checksum_table(shard: Shard, data: bytes) -> npt.NDArray[np.uint32]:
    return np.array(_block_checksums(shard, data), "<u4")


class ShardReader:
    """It does not map the file: mapped pages count as memory, and kill a reader if they vanish."""

    def __init__(self, folder: Path, shard: Shard) -> None:
        self.path, self._shard = folder / shard.name, shard
        self._checksums: npt.NDArray[np.uint32] | None = None

    def read(self, file: "OpenFile", start: int, stop: int) -> bytes | None:
        """Some of its bytes, or None if the shard is damaged."""
        if self._checksums is None:
            self._checksums = self._read_table()
        first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
        offset = first * BLOCK_BYTES
        data = file.read(offset, last * BLOCK_BYTES - offset)
        expected = self._checksums[first:last].tolist()
        if offset + len(data) < stop or _block_checksums(self._shard, data) != expected:
            whole, offset = file.read(0, -1), 0
            if hashlib.sha256(whole).hexdigest() != self._shard.sha256:
                return None
            data, self._checksums = whole, _checksum_table(self._shard, whole)
        return data[start - offset : stop - offset]

    def mend_table(self) -> None:
        """Store the checksums that a read has had to work out, so that none has to again."""
        if self._checksums is not None and not np.array_equal(self._checksums, self._read_table()):
            with contextlib.suppress(FastweightError):  # A read-only cache is still a good one.
                write_atomic(self.path.with_suffix(_SUFFIX), self._checksums.tobytes())

    def _read_table(self) -> npt.NDArray[np.uint32]:
        try:
            return np.fromfile(self.path.with_suffix(_SUFFIX), "<u4")
        except OSError:
            return np.empty(0, "<u4")


class OpenFile:
    """Closes when it is dropped, as from a cache of open files."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)
