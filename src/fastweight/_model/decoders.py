"""Advances a batch of states by one token each."""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import torch

from fastweight._model.network import Network, State
from fastweight._model.ttt import Block, LayerState, TTTNetwork
from fastweight._ops.decode import LayerWeights, TokenStep
from fastweight._ops.forms import runs_natively

# With more rows than this, torch's matrix products win back their cost per call.
_LARGEST_NATIVE_BATCH = 16

Logits = npt.NDArray[np.float32]
Step = Callable[[Sequence[int]], Logits]
"""Takes a token for each row, and gives logits [B, vocab] that hold until the next call."""


def make_step(network: Network, state: State) -> Step:
    """The fastest way to go on from `state`, which is not modified."""
    is_small = len(next(iter(state.values()))) <= _LARGEST_NATIVE_BATCH
    if isinstance(network, TTTNetwork) and is_small and runs_natively(network.head, network.head):
        return native_step(network, state)
    return portable_step(network, state)


def native_step(network: TTTNetwork, state: State) -> Step:
    layers, states = [], []
    for index, block in enumerate(network.blocks):
        assert isinstance(block, Block)
        # By name, so that a parameter which the kernel does not know is an error.
        weights = {name.removeprefix("mixer."): each for name, each in block.named_parameters()}
        layers.append(LayerWeights(**weights))
        states.append([state[f"{index}.{field}"] for field in LayerState._fields])
    return TokenStep(network.embedding, network.norm, layers, states)


def portable_step(network: Network, state: State) -> Step:
    @torch.no_grad()
    def step(tokens: Sequence[int]) -> Logits:
        nonlocal state
        inputs = torch.tensor(tokens, device=network.head.device)[:, None]
        hidden, state = network(inputs, state, torch.zeros_like(inputs, dtype=torch.bool))
        return (hidden[:, 0] @ network.head.T).float().cpu().numpy()

    return step
