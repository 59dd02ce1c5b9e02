"""The decoded corpus in one temporary file, so that it is read once and then addressed at will."""

import codecs
import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
import numpy.typing as npt

from fastweight._text.compression import CHUNK_BYTES

Spans = npt.NDArray[np.int64]
"""Shape (n, 2): where stretches of text start and stop in the spool, in bytes."""

LINE_SEARCH_BYTES = 512
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
"""Its multiples leave no large gaps, so it spreads both samples and hashes."""


@dataclass(frozen=True)
class Texts:
    """Some documents in a spool."""

    spans: Spans
    keys: npt.NDArray[np.uint64]
    """A hash of each one's content."""
    fingerprint: str
    """A hash of them all that ignores their order, since that follows from their file names."""


def content_key(pieces: Iterable[str]) -> int:
    """The key that a document with this text has in a spool."""
    hasher = hashlib.sha256()
    for piece in pieces:
        hasher.update(piece.encode(errors="replace"))  # The tokenizer refuses such text, clearly.
    return _key_of(hasher.digest())


def _key_of(digest: bytes) -> int:
    return int.from_bytes(digest[:8])


def span_sizes(spans: Spans) -> npt.NDArray[np.int64]:
    return spans[:, 1] - spans[:, 0]


def total_bytes(spans: Spans) -> int:
    return int(span_sizes(spans).sum())


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = 0

    def append(self, pieces: Iterable[str]) -> tuple[int, int, bytes]:
        """A document's start, stop and hash. All appending comes before any reading."""
        start, hasher = self._size, hashlib.sha256()
        for piece in pieces:
            data = piece.encode()
            hasher.update(data)
            self._size += self._file.write(data)
        return start, self._size, hasher.digest()

    def text(self, start: int, stop: int) -> str:
        return self.read(start, stop).decode()

    def pieces(self, start: int, stop: int) -> Iterator[str]:
        edges = range(start, stop, CHUNK_BYTES)
        chunks = (self.read(edge, min(edge + CHUNK_BYTES, stop)) for edge in edges)
        return codecs.iterdecode(chunks, "utf-8")

    def cut_before(self, position: int, floor: int) -> int:
        """The start of the line that `position` is in, or if that is far, of its character."""
        floor = max(floor, position - LINE_SEARCH_BYTES)
        data = self.read(floor, position + 1)
        if (line_end := data.rfind(b"\n", 0, -1)) >= 0:
            return floor + line_end + 1
        while position > floor and data[position - floor] & 0xC0 == 0x80:
            position -= 1
        return position

    def spread(self, spans: Spans, excerpt_bytes: int) -> Iterator[tuple[int, int]]:
        """Cover the spans with excerpts, in an order whose every prefix is spread evenly."""
        counts = -(-span_sizes(spans) // excerpt_bytes)
        firsts = np.cumsum(counts) - counts
        for number in np.argsort(np.arange(counts.sum(), dtype=np.uint64) * GOLDEN_RATIO):
            index = np.searchsorted(firsts, number, side="right") - 1
            first, last = spans[index].tolist()
            start = first + int(number - firsts[index]) * excerpt_bytes
            stop = start + excerpt_bytes
            yield (
                self.cut_before(start, first) if start > first else first,
                self.cut_before(stop, first) if stop < last else last,
            )

    def sample(self, spans: Spans, size: int) -> Iterator[str]:
        """About `size` bytes of text from across the spans, or all of it if there is no more."""
        for start, stop in self.spread(spans, 16 << 10):
            yield self.text(start, stop)
            if (size := size - (stop - start)) <= 0:
                return

    def read(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)


class TextsBuilder:
    """Appends documents to a spool, which others may be appending to as well."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._edges, self._keys, self._hash_sum = array("q"), array("Q"), 0

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, pieces: Iterable[str]) -> None:
        start, stop, digest = self._spool.append(pieces)
        self._edges.extend((start, stop))
        self._keys.append(_key_of(digest))
        self._hash_sum += int.from_bytes(digest)

    def finish(self) -> Texts:
        spans = np.frombuffer(self._edges, np.int64).reshape(-1, 2)
        keys = np.frombuffer(self._keys, np.uint64)
        return Texts(spans, keys, f"{self._hash_sum % (1 << 256):064x}")
