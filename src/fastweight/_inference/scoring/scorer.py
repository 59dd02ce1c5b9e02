"""Feeds a network one long row of tokens, in constant memory, and says what each token cost."""

import copy
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastweight._errors import FastweightError
from fastweight._inference.dynamic_evaluation import BLOCK, DynamicEvaluator
from fastweight._inference.scoring.token_rows import Ids, Losses, as_batch, unmark
from fastweight._model.network import Network
from fastweight._model.state import State


class NotFiniteError(FastweightError):
    """The network has diverged."""


class Costs(NamedTuple):
    """In nats, for each token. Those of openers mean nothing."""

    losses: Losses
    break_losses: Losses
    """What it would have cost to learn only that the token starts with a line break."""


class Scorer:
    """The losses do not depend on how the row is divided among the calls to `read`."""

    def __init__(self, network: Network, rate: float = 0.0, at_once: int | None = None) -> None:
        """With a `rate`, it learns from what it has scored, on its own copy of the network.

        `at_once` limits the tokens in a pass, and so the memory.
        """
        self._device = network.device
        # A CPU is fastest while the activations stay in its cache.
        fastest = 1024 if self._device.type == "cpu" else 16384
        self._longest_block = min(fastest, at_once or fastest)
        self.evaluator = DynamicEvaluator(network, rate) if rate else None
        self.network = self.evaluator.network if self.evaluator else network
        self.state: State = None
        self.pending: Ids = np.empty(0, np.int64)
        """Scored, but not yet in `state`: the last token, or an evaluator's unfinished block."""
        self.breaks: Tensor | None = None
        """The tokens that start with a line break. Without them, the break losses are 0."""

    def read(self, row: Ids) -> Costs:
        tokens = np.concatenate([self.pending, row])
        costs = np.zeros((2, len(tokens)), np.float32)
        start = absorbed = 0
        while start < len(tokens) - 1:
            size = self._block_size(len(tokens) - 1 - start)
            block = tokens[start : start + size + 1]
            if self.evaluator and size == BLOCK:
                scored, state = self.evaluator.score_then_learn(block, self.state, self._measure)
            else:
                scored, state = self._score(block)
            costs[:, start + 1 : start + len(block)] = scored.cpu().numpy()
            start += size
            if size == BLOCK or not self.evaluator:
                self.state, absorbed = state, start
        self.pending = tokens[absorbed:].copy()
        if not np.isfinite(costs).all():
            raise self.overflow()
        return Costs(*costs[:, len(tokens) - len(row) :])

    def _block_size(self, left: int) -> int:
        if self.evaluator:
            return min(left, BLOCK)
        # Powers of two, because torch keeps megabytes for each new shape of matrix product.
        return min(left if left <= BLOCK else 1 << left.bit_length() - 1, self._longest_block)

    @torch.no_grad()
    def _score(self, block: Ids) -> tuple[Tensor, State]:
        inputs, resets, targets = as_batch(block[None], self._device)
        features, state = self.network(inputs, self.state, resets)
        return self._measure(features[0], targets[0]), state

    def _measure(self, features: Tensor, targets: Tensor) -> Tensor:
        if self.breaks is not None:
            return self.network.token_and_subset_losses(features, targets, self.breaks)
        losses = self.network.token_losses(features, targets)
        return torch.stack([losses, torch.zeros_like(losses)])

    def next_break_loss(self) -> float:
        logits = self.predict()[0][0]
        return float(logits.logsumexp(0) - logits[self.breaks].logsumexp(0))

    @torch.no_grad()
    def predict(self) -> tuple[Tensor, State]:
        """The logits [1, vocab] of the next token, and the state that it would meet."""
        tokens, resets = unmark(self.pending[None], self._device)
        features, state = self.network(tokens, self.state, resets)
        return self.network.logits(features[:, -1]), state

    @torch.inference_mode(False)
    def fork(self) -> Self:
        """A scorer that goes on from here and leaves this one as it is."""
        if self.evaluator:
            return copy.deepcopy(self)
        fork = copy.copy(self)
        fork.state = self.network.fork_state(self.state)
        return fork

    def overflow(self) -> NotFiniteError:
        cure = "Give a lower --adapt-rate." if self.evaluator else "Train it with a lower --lr."
        return NotFiniteError(f"The model's predictions are not finite numbers. {cure}")
