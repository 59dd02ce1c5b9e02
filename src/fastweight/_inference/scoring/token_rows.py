"""Many documents as one row of token ids, in which a negative id marks a fresh start.

The id `~t` is token `t` as an *opener*: the state is cleared before it, and it is not scored.
"""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._model.axiom import AxiomNetwork
from fastweight._model.network import Network
from fastweight._ops.head import IGNORED

Ids = npt.NDArray[np.int64]
Losses = npt.NDArray[np.float32]

ENGINE_BLOCK = 512
"""The most tokens that the Axiom engine scores from one fresh state."""


def start_token(network: Network) -> int | None:
    """The token that opens each document. The Axiom engine has none, whatever training used."""
    return None if isinstance(network, AxiomNetwork) else network.shape.start_token


class ResetMarker:
    """Adds the openers to a document whose ids arrive in parts."""

    def __init__(self, network: Network) -> None:
        self._start = start_token(network)
        self._seen = 0
        self._last = 0

    def mark(self, ids: Ids) -> Ids:
        if not len(ids):
            return ids
        seen, last = self._seen, self._last
        self._seen, self._last = seen + len(ids), ids[-1]
        if self._start is not None:
            return ids if seen else np.concatenate([[~self._start], ids])
        # Each further block is opened by the last token of the block before, so none is skipped.
        index = np.arange(seen, self._seen)
        (places,) = np.nonzero((index > 1) & (index % (ENGINE_BLOCK - 1) == 1))
        row = np.insert(ids, places, ~np.concatenate([[last], ids])[places])
        if not seen:
            row[0] = ~row[0]
        return row


def unmark(rows: Ids, device: torch.device) -> tuple[Tensor, Tensor]:
    """The plain ids, and where the state is cleared."""
    resets = rows < 0
    tokens = np.where(resets, ~rows, rows)
    return torch.from_numpy(tokens).to(device), torch.from_numpy(resets).to(device)


def as_batch(rows: Ids, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs, resets and targets, each [B, T], of rows [B, T + 1]."""
    targets = np.where(rows[:, 1:] < 0, IGNORED, rows[:, 1:])
    return *unmark(rows[:, :-1], device), torch.from_numpy(targets).to(device)
