"""What was computed for the beginnings of token sequences, kept for others that begin alike."""

import collections
import hashlib
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np
import numpy.typing as npt

Value = TypeVar("Value")


class PrefixCache(Generic[Value]):
    """A sequence is cut into blocks as its length is into powers of two, the longest first.

    So a prefix is always reached by the same blocks, and its value is the same to the last bit
    whether it was kept or is computed again.
    """

    def __init__(self, capacity: int, shortest_block: int, longest_block: int) -> None:
        self._capacity, self._shortest, self._longest = capacity, shortest_block, longest_block
        self._values = collections.OrderedDict[bytes, Value]()

    def walk(
        self,
        ids: npt.NDArray[np.int64],
        empty: Value,
        extend: Callable[[Value, npt.NDArray[np.int64]], Value],
    ) -> Iterator[tuple[int, Value]]:
        """Yield lengths and values: the longest prefix that was kept, then a block more each time.

        What is left at the end is shorter than the shortest block.
        """
        keys = self._keys(ids)
        length, value = 0, empty
        for stop, key in keys.items():
            if key in self._values:
                self._values.move_to_end(key)
                length, value = stop, self._values[key]
        yield length, value
        for stop, key in keys.items():
            if stop > length:
                length, value = stop, extend(value, ids[length:stop])
                self._values[key] = value
                if len(self._values) > self._capacity:
                    self._values.popitem(last=False)
                yield length, value

    def _keys(self, ids: npt.NDArray[np.int64]) -> dict[int, bytes]:
        keys, digest, start = {}, hashlib.sha256(), 0
        while (left := len(ids) - start) >= self._shortest:
            stop = start + min(self._longest, 1 << left.bit_length() - 1)
            digest.update(ids[start:stop].tobytes())
            keys[stop], start = digest.digest(), stop
        return keys
