"""Many documents as one row of token ids, in which a negative id marks a fresh start.

The id `~t` is token `t` as an *opener*: the state is cleared before it, and it is not scored.
"""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._model.network import Conventions
from fastweight._ops.head import IGNORED
from fastweight._ops.transfers import upload
from fastweight._recall.spelling import unmarked

Ids = npt.NDArray[np.int64]
Losses = npt.NDArray[np.float32]


class ResetMarker:
    """Adds the openers to a document whose ids arrive in parts."""

    def __init__(self, conventions: Conventions) -> None:
        self._start, self._limit = conventions.start_token, conventions.block_limit
        self._seen = 0
        self._last = 0

    def mark(self, ids: Ids) -> Ids:
        if not len(ids):
            return ids
        seen, last = self._seen, self._last
        if not seen and self._start is not None:
            ids = np.concatenate([[self._start], ids])
        self._seen, self._last = seen + len(ids), ids[-1]
        row = ids.copy()
        if self._limit is not None:
            # A further block is opened by the last token of the block before, so none is skipped.
            index = np.arange(seen, self._seen)
            (places,) = np.nonzero((index > 1) & ((index - 1) % (self._limit - 1) == 0))
            row = np.insert(ids, places, ~np.concatenate([[last], ids])[places])
        if not seen:
            row[0] = ~row[0]
        return row


def unmark(rows: Ids, device: torch.device) -> tuple[Tensor, Tensor]:
    """The plain ids, and where the state is cleared."""
    ids, resets = torch.from_numpy(unmarked(rows)), torch.from_numpy(rows < 0)
    return upload(ids, device), upload(resets, device)


def as_batch(rows: Ids, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs, resets and targets, each [B, T], of rows [B, T + 1]."""
    targets = np.where(rows[:, 1:] < 0, IGNORED, rows[:, 1:])
    return *unmark(rows[:, :-1], device), upload(torch.from_numpy(targets), device)
