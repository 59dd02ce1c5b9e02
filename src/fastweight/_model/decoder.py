"""Advancing a batch of states by one token each."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
import numpy.typing as npt
import torch

from fastweight._model.state import State, flatten_state, map_state
from fastweight._recall.lookup import Evidence

if TYPE_CHECKING:
    from fastweight._model.network import Network

Logits = npt.NDArray[np.floating]


class Decoder(Protocol):
    def __call__(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Logits:
        """Takes a token for each row, and gives logits [B, vocab] that hold until the next call.

        With `parents`, each token follows that row of the last call, as in a beam search. There
        may then be fewer rows than the decoder began with.
        """


def join_states(states: Sequence[State]) -> State:
    return map_state(lambda *rows: torch.cat(rows), *states)


class TorchDecoder:
    """Decodes through `forward`, so it serves any network."""

    def __init__(
        self, network: "Network", states: Sequence[State], evidence: Evidence | None = None
    ) -> None:
        self._network, self._device, self._evidence = network, network.device, evidence
        # States that grow with the text differ in size, and cannot share a batch.
        sizes = [{name: x.shape for name, x in flatten_state(each).items()} for each in states]
        are_alike = all(size == sizes[0] for size in sizes)
        self._states = [join_states(states)] if are_alike else list(states)

    @torch.no_grad()
    def __call__(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Logits:
        if parents is not None:
            (state,) = self._states  # Branches of one text are alike.
            self._states = [map_state(operator.itemgetter(list(parents)), state)]
        batches = torch.tensor(tokens, device=self._device).view(len(self._states), -1, 1)
        logits = []
        for index, batch in enumerate(batches):
            resets = torch.zeros_like(batch, dtype=torch.bool)
            rows = operator.itemgetter(slice(index * len(batch), (index + 1) * len(batch)))
            evidence, state = self._evidence and self._evidence.map(rows), self._states[index]
            features, self._states[index] = self._network(batch, state, resets, evidence=evidence)
            logits.append(self._network.logits(features[:, 0]))
        return torch.cat(logits).float().cpu().numpy()
