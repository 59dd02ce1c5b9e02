"""Feeds a network one long row of tokens, in constant memory, and says what each token cost."""

import copy
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastweight._errors import FastweightError
from fastweight._inference.dynamic_evaluation import BLOCK, DynamicEvaluator
from fastweight._inference.scoring.token_rows import Ids, Losses, as_batch, unmark
from fastweight._model.network import Network, State
from fastweight._ops.head import token_losses


class Costs(NamedTuple):
    """In nats, for each token. Those of openers mean nothing."""

    losses: Losses
    break_losses: Losses
    """What it would have cost to learn only that the token starts with a line break."""


class Scorer:
    """The losses do not depend on how the row is divided among the calls to `read`."""

    def __init__(self, network: Network, rate: float = 0.0) -> None:
        """With a `rate`, it learns from what it has scored, on its own copy of the network."""
        self.learner = DynamicEvaluator(network, rate) if rate else None
        self.network = self.learner.network if self.learner else network
        self.state: State | None = None
        self.pending: Ids = np.empty(0, np.int64)
        """Scored, but not yet in `state`: the last token, or a learner's unfinished block."""
        self.breaks: Tensor | None = None
        """The tokens that start with a line break. Without them, the break losses are 0."""

    def read(self, row: Ids) -> Costs:
        tokens = np.concatenate([self.pending, row])
        costs = np.zeros((2, len(tokens)), np.float32)
        start = absorbed = 0
        while start < len(tokens) - 1:
            size = self._block_size(len(tokens) - 1 - start)
            block = tokens[start : start + size + 1]
            if self.learner and size == BLOCK:
                scored, state = self.learner.score_then_learn(block, self.state, self._measure)
            else:
                scored, state = self._score(block)
            costs[:, start + 1 : start + len(block)] = scored.cpu().numpy()
            start += size
            if size == BLOCK or not self.learner:
                self.state, absorbed = state, start
        self.pending = tokens[absorbed:].copy()
        if not np.isfinite(costs).all():
            raise self.overflow()
        return Costs(*costs[:, len(tokens) - len(row) :])

    def _block_size(self, left: int) -> int:
        if self.learner or left <= BLOCK:
            return min(left, BLOCK)
        # Powers of two, because torch keeps megabytes for each new shape of matrix product. A CPU
        # is fastest while the activations stay in its cache.
        return min(1 << left.bit_length() - 1, 1024 if self.network.head.is_cpu else 16384)

    @torch.no_grad()
    def _score(self, block: Ids) -> tuple[Tensor, State]:
        inputs, resets, targets = as_batch(block[None], self.network.head.device)
        hidden, state = self.network(inputs, self.state, resets)
        return self._measure(hidden[0], targets[0]), state

    @torch.no_grad()
    def _measure(self, hidden: Tensor, targets: Tensor) -> Tensor:
        head = self.network.head
        losses = token_losses(hidden, head, targets)
        if self.breaks is None:
            return torch.stack([losses, torch.zeros_like(losses)])
        normaliser = losses + (hidden * head[targets.clamp(min=0)]).sum(-1)
        return torch.stack([losses, normaliser - (hidden @ head[self.breaks].T).logsumexp(-1)])

    def next_break_loss(self) -> float:
        logits = self.predict()[0][0]
        return float(logits.logsumexp(0) - logits[self.breaks].logsumexp(0))

    @torch.no_grad()
    def predict(self) -> tuple[Tensor, State]:
        """The logits [1, vocab] of the next token, and the state that it would meet."""
        tokens, resets = unmark(self.pending[None], self.network.head.device)
        hidden, state = self.network(tokens, self.state, resets)
        return hidden[:, -1] @ self.network.head.T, state

    @torch.inference_mode(False)
    def fork(self) -> Self:
        """A reader that goes on from here and leaves this one as it is."""
        return copy.deepcopy(self) if self.learner else copy.copy(self)

    def overflow(self) -> FastweightError:
        cure = "Give a lower --adapt-rate." if self.learner else "Train it with a lower --lr."
        return FastweightError(f"The model's predictions are not finite numbers. {cure}")
