"""The positions of an epoch that nobody has consumed, in a size that ignores how many they are.

Dealing a sequence to W ranks lays it out in rows of W, and each rank consumes the top of its own
column. So W counts describe one deal however uneven it was, and its survivors, read row by row,
are the sequence for the next deal:

    counts   0  2  1
             0  .  .
             3  .  5        survivors: 0 3 5 6 7 8
             6  7  8
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Positions:
    """`range(start, stop)`, less what each of `deals` consumed, oldest first."""

    start: int
    stop: int
    deals: tuple[tuple[int, ...], ...] = ()

    def __len__(self) -> int:
        return self.stop - self.start - sum(map(sum, self.deals))

    def at(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        for counts in reversed(self.deals):
            indices = _survivors(counts, indices)
        return indices + self.start

    def without(self, consumed: Sequence[int]) -> "Positions":
        """What is left once each rank has consumed so many of its share.

        Whatever precedes the first survivor is folded into `start`. That erases a deal as soon as
        the ranks have passed its ragged edge, and at once if they were in step.
        """
        deals = []
        first = 0
        for counts in reversed((*self.deals, consumed)):
            first = int(_survivors(counts, np.array([first], dtype=np.int64))[0])
            cells = (divmod(first + offset, len(counts)) for offset in range(len(counts)))
            ahead = tuple(max(0, counts[column] - row) for row, column in cells)
            if any(ahead):
                deals.append(ahead)
        return Positions(self.start + first, self.stop, tuple(reversed(deals)))


def share(size: int, rank: int, world_size: int) -> int:
    """How many of `size` positions are dealt to a rank."""
    return len(range(rank, size, world_size))


def _survivors(counts: Sequence[int], indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where the survivors with these indices stood before the deal."""
    consumed = np.array(counts, dtype=np.int64)
    # Band b starts at the row where the (b + 1)-th column comes back into play.
    first_rows = np.sort(consumed)
    survivors_above = first_rows * np.arange(1, len(counts) + 1) - np.cumsum(first_rows)
    bands = np.searchsorted(survivors_above, indices, side="right") - 1
    result = np.empty_like(indices)
    for band in set(bands.tolist()):
        inside = bands == band
        columns = np.flatnonzero(consumed <= first_rows[band])
        row, column = np.divmod(indices[inside] - survivors_above[band], len(columns))
        result[inside] = (first_rows[band] + row) * len(counts) + columns[column]
    return result
