"""Gradient steps on a network's ordinary weights, over text that it has already scored."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastweight._inference.rows import Ids, as_batch
from fastweight._model.network import Network, State
from fastweight._ops.head import head_loss
from fastweight._optim.adamw import AdamW

BLOCK = 64
"""Tokens between steps."""
REPLAYS = 1
"""How many earlier blocks join each step, so that the newest does not wash out the rest."""
REPLAY_TOKENS = 1 << 16
BETAS = (0.0, 0.999)


class Learner:
    @torch.inference_mode(False)
    def __init__(self, network: Network, rate: float) -> None:
        self.rate = rate
        self.network = copy.deepcopy(network).requires_grad_()
        self.optimizer = AdamW(self.network.named_parameters(), rate, BETAS, weight_decay=0.0)
        self.steps = 0
        self.recent: Ids = np.empty(0, np.int64)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def score_then_learn(
        self, block: Ids, state: State | None, measure: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, State]:
        """The losses of `block[1:]` before the step, and the state after `block[:-1]`."""
        network = self.network
        self.recent = np.concatenate([self.recent[-REPLAY_TOKENS:-1], block])
        starts = np.random.default_rng(self.steps).integers(len(self.recent) - BLOCK, size=REPLAYS)
        rows = np.stack([block, *(self.recent[start : start + BLOCK + 1] for start in starts)])
        inputs, resets, targets = as_batch(rows, network.head.device)
        resets[1:, 0] = True
        if state is not None:
            state = {name: torch.cat([part] * len(rows)) for name, part in state.items()}
        hidden, state = network(inputs, state, resets)
        losses = measure(hidden[0], targets[0])
        (head_loss(hidden, network.head, targets) / targets.numel()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        return losses, {name: part[:1].detach() for name, part in state.items()}
