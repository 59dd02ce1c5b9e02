"""Cuts a token stream into training windows, in which each token is a target once per epoch."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt

Ids = npt.NDArray[np.int64]
PADDING = -100
"""The target at a position that has none."""


class Stream(Protocol):
    def __len__(self) -> int: ...
    def read(self, start: int, stop: int) -> Ids: ...


def derive_seed(*parts: object) -> int:
    """A 63-bit number that depends on nothing but `parts`, in any version of any library."""
    digest = hashlib.sha256(" ".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


class Windows:
    """The stream is read as a ring, so its first start token also ends its last document.

    The cuts move each epoch, so that no token always has as little context as it had before.
    """

    def __init__(self, stream: Stream, size: int, seed: int) -> None:
        self.stream, self.size, self._length = stream, size, len(stream)
        self._first_cut = functools.lru_cache(2)(functools.partial(derive_seed, seed))

    def __len__(self) -> int:
        return -(-self._length // self.size)

    def target_count(self, index: int) -> int:
        return min(self.size, self._length - index * self.size)

    def start(self, epoch: int, index: int) -> int:
        """The place of a window's first input in the stream."""
        return (self._first_cut(epoch) + index * self.size) % self._length

    def read(self, epoch: int, index: int) -> Ids:
        """One more token than the window has targets."""
        start = self.start(epoch, index)
        wanted = self.target_count(index) + 1
        ids = self.stream.read(start, start + wanted)
        if len(ids) == wanted:
            return ids
        return np.concatenate([ids, self.stream.read(0, wanted - len(ids))])

    def batch(self, samples: Sequence[tuple[int, int]]) -> tuple[Ids, Ids]:
        """The inputs and targets, each [samples, size], of some (epoch, index) pairs."""
        inputs = np.zeros((len(samples), self.size), dtype=np.int64)
        targets = np.full_like(inputs, PADDING)
        for row, sample in enumerate(samples):
            ids = self.read(*sample)
            inputs[row, : len(ids) - 1], targets[row, : len(ids) - 1] = ids[:-1], ids[1:]
        return inputs, targets
