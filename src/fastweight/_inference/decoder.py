"""Advances a batch of states by one token each."""

from collections.abc import Callable, Sequence

import torch

from fastweight._inference.sampling import Logits
from fastweight._model.network import Network, State

Step = Callable[[Sequence[int]], Logits]
"""Takes a token for each row, and gives logits [B, vocab] that hold until the next call."""


def make_step(network: Network, state: State) -> Step:
    """The fastest way to go on from `state`, which is not modified."""
    return portable_step(network, state)


def portable_step(network: Network, state: State) -> Step:
    @torch.no_grad()
    def step(tokens: Sequence[int]) -> Logits:
        nonlocal state
        inputs = torch.tensor(tokens, device=network.head.device)[:, None]
        hidden, state = network(inputs, state, torch.zeros_like(inputs, dtype=torch.bool))
        return (hidden[:, 0] @ network.head.T).float().cpu().numpy()

    return step
