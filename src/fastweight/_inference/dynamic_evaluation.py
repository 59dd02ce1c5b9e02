"""Gradient steps on a network's ordinary weights, over text that it has already scored."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from fastweight._inference.scoring.token_rows import Ids, as_batch
from fastweight._model.network import Features, Network, Role
from fastweight._model.state import State, map_state
from fastweight._optim.adamw import AdamW
from fastweight._recall.lookup import Evidence

BLOCK = 32
"""Tokens between steps. Fewer predict better, and take longer."""
# What was read last says most about what comes next, so momentum only blurs it.
BETAS = (0.0, 0.999)
# Adam's epsilon, as the norm of a whole gradient. It spares weights that the text hardly touches.
DAMPING = 0.3
# Most of what a step teaches holds only nearby. So now and then the weights fall back towards a
# slow copy, which moves a little towards them: an eighth of each step stays, and the rest fades.
SETTLE_EVERY, FALL_BACK, KEEP = 8, 0.1, 0.014
# The output head holds which tokens this text favours, which is what changes fastest.
HEAD_RATE_FACTOR = 3


class DynamicEvaluator:
    @torch.inference_mode(False)
    def __init__(self, network: Network, rate: float) -> None:
        self.rate = rate
        self.network = copy.deepcopy(network)
        self._weights = weights = self.network.parameters_in(Role.MATRIX, Role.VECTOR, Role.HEAD)
        self.slow_weights = {name: weight.detach().clone() for name, weight in weights.items()}
        eps = DAMPING / sum(weight.numel() for weight in weights.values()) ** 0.5
        head = self.network.parameters_in(Role.HEAD).items()
        rest = self.network.parameters_in(Role.MATRIX, Role.VECTOR).items()
        self.optimizer = AdamW(rest, rate, BETAS, eps, weight_decay=0.0)
        if head:
            self.optimizer.add_param_group({"params": head, "lr": HEAD_RATE_FACTOR * rate})
        self.steps = 0

    @torch.inference_mode(False)
    @torch.enable_grad()
    def score_then_learn(
        self,
        block: Ids,
        state: State,
        evidence: Evidence | None,
        measure: Callable[[Features, Tensor], Tensor],
    ) -> tuple[Tensor, State]:
        """The costs of `block[1:]` before the step, and the state after `block[:-1]`."""
        network = self.network
        inputs, resets, targets = as_batch(block[None], network.device)
        features, state = network(inputs, state, resets, evidence=evidence)
        costs = measure(features[0], targets[0])
        (network.summed_loss(features, targets) / BLOCK).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        if self.steps % SETTLE_EVERY == 0:
            self._settle()
        return costs, map_state(Tensor.detach, state)

    @torch.no_grad()
    def _settle(self) -> None:
        for name, weight in self._weights.items():
            slow = self.slow_weights[name]
            weight.lerp_(slow.lerp_(weight, KEEP), FALL_BACK)
