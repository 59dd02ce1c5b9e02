"""The gate on logits that need no gradient, which spares two products with the head."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastweight._ops.forms import runs_natively
from fastweight._ops.head.portable import LossWithGradients
from fastweight._recall.compiled import is_compiled
from fastweight._recall.gate import cpu, portable
from fastweight._recall.lookup import Evidence
from fastweight._recall.spec import RecallSpec


class FrozenGate(NamedTuple):
    logits: Tensor
    """[rows, vocab]"""
    context: Tensor
    """[rows, gate_rows]: what the gate knows of the features."""
    weights: Tensor
    spec: RecallSpec
    evidence: Evidence

    @torch.no_grad()
    def log_probs(self) -> Tensor:
        values = self._values()
        if not self._is_native(values):
            return portable.log_probs_of_values(values, self.weights, self.spec, self.evidence)
        cpu.bind_gate(values, self.weights, self.spec, self.evidence.map(Tensor.contiguous))()
        return values[:, : -self.spec.gate_rows]

    @torch.no_grad()
    def token_losses(self, targets: Tensor) -> Tensor:
        values = self._values()
        return self._step(values).apply(values, self.evidence, targets, with_gradient=False)

    def summed_loss(self, targets: Tensor) -> Tensor:
        """With a gradient for `context` and `weights`."""

        def sum_and_gradients(*inputs: Tensor) -> tuple[Tensor, ...]:
            step = self._step(values := self._values())
            losses = step.apply(values, self.evidence, targets, with_gradient=True)
            return losses.sum(), values[:, -self.spec.gate_rows :].clone(), step.grad_weights

        return LossWithGradients.apply(self.context, self.weights, sum_and_gradients)

    def _values(self) -> Tensor:
        return torch.cat([self.logits.float(), self.context.float()], -1)

    def _is_native(self, values: Tensor) -> bool:
        return runs_natively(values, self.weights) and is_compiled(self.spec)

    def _step(self, values: Tensor) -> portable.GateStep:
        form = cpu.NativeStep if self._is_native(values) else portable.GateStep
        return form(values.T, self.weights, self.spec, self.evidence)
