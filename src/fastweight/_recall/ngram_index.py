"""An immutable index from the contexts of some tokens to the places where they occur.

A *key* is a context's hash, and below it the position of its end. Each context has a sorted row of
them, so its occurrences lie side by side, from the earliest to the latest. A directory says where
the keys with each value of their top bits begin, so a *short* key can leave those bits out.
csrc/recall_lookup/ngram_index.h is the twin of this file.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fastweight._recall.spelling import Marked

HASH_BITS = {8: 39, 4: 27}
"""By the bytes of a key."""
_LONG_POSITION_BITS, _BUCKET_BITS = 24, 5

Integers = npt.NDArray[np.int64]


class KeyFormat(NamedTuple):
    key_bytes: int
    directory_bits: int

    @classmethod
    def of(cls, key_bytes: int, positions: int) -> "KeyFormat":
        """It has 16 to 32 keys for each entry of the directory."""
        return cls(key_bytes, max(0, (positions - 1).bit_length() - _BUCKET_BITS))

    @property
    def position_bits(self) -> int:
        return _LONG_POSITION_BITS if self.key_bytes == 8 else self.directory_bits + _BUCKET_BITS

    @property
    def bucket_shift(self) -> int:
        return HASH_BITS[self.key_bytes] + self.position_bits - self.directory_bits

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<i8" if self.key_bytes == 8 else "<u4")

    def id_dtype(self, vocab_size: int) -> np.dtype[Any]:
        return np.dtype("<u2" if self.key_bytes == 4 and vocab_size <= 1 << 16 else "<i4")

    def directory(self, keys: Integers) -> npt.NDArray[np.int32]:
        """For rows of whole, sorted keys."""
        lasts = (np.arange((1 << self.directory_bits) + 1) << self.bucket_shift) - 1
        return np.array([row.searchsorted(lasts, "right") for row in keys], np.int32)


class NgramIndex(NamedTuple):
    keys: npt.NDArray[Any]
    """[contexts, positions]"""
    directory: npt.NDArray[np.int32]
    """[contexts, buckets + 1]"""
    tokens: npt.NDArray[Any]
    """Some that lead up to the first position, and then the token after each position."""
    first: int = 0
    """The number of its first position, when several indexes cover one text."""

    @property
    def size(self) -> int:
        return self.keys.shape[1]

    @property
    def stop(self) -> int:
        return self.first + self.size

    @property
    def successors(self) -> npt.NDArray[Any]:
        return self.tokens[len(self.tokens) - self.size :]

    @property
    def format(self) -> KeyFormat:
        return KeyFormat(self.keys.itemsize, (self.directory.shape[1] - 1).bit_length() - 1)

    def unpacked(self) -> tuple[Integers, Integers]:
        """The hash and the place of each key."""
        format, sizes = self.format, np.diff(self.directory)
        tops = np.tile(np.arange(sizes.shape[1]) << format.bucket_shift, len(sizes))
        keys = tops.repeat(sizes.ravel()).reshape(self.keys.shape) | self.keys
        return np.divmod(keys, 1 << format.position_bits)

    def entries_from(self, hashes: Integers, positions: Integers) -> Integers:
        """Where in their rows the occurrences of `hashes` [contexts, N] begin, from each of
        `positions` [..., 1, N] onwards."""
        format, rows = self.format, np.arange(len(hashes))[:, None]
        keys = hashes << format.position_bits
        buckets = keys >> format.bucket_shift
        wanted = keys.astype(format.dtype) + (positions - self.first).clip(0, self.size)
        low, high = (self.directory[rows, buckets + x] + 0 * wanted for x in (0, 1))
        while (is_open := low < high).any():
            middle = (low + high) // 2
            is_later = is_open & (self.keys[rows, middle * is_open] < wanted)
            low, high = np.where(is_later, middle + 1, low), np.where(is_later, high, middle)
        return low

    def places_of(self, rows: Integers, entries: Integers) -> Integers:
        return self.keys[rows, entries].astype(np.int64) % (1 << self.format.position_bits)


def packed(hashes: Integers, places: Integers, key_bytes: int) -> tuple[Any, npt.NDArray[np.int32]]:
    """The keys and the directory of an index."""
    format = KeyFormat.of(key_bytes, hashes.shape[1])
    keys = hashes << format.position_bits | places
    keys.sort()
    return keys.astype(format.dtype, copy=False), format.directory(keys)


def as_ring(ids: npt.NDArray[Any], start_token: int) -> Marked:
    """For an index of documents that each begin with the start token, which also ends the last."""
    ring = np.append(ids, start_token).astype(np.int32)
    return np.where(ring == start_token, ~ring, ring)
