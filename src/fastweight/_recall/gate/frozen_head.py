"""The gate on logits that are given and need no gradient, which spares two products with the head.

`logits` are [rows, vocab], and `context` [rows, gate_rows] is what the gate knows of the features.
"""

import torch
from torch import Tensor

from fastweight._ops.forms import runs_natively
from fastweight._ops.head.portable import LossWithGradients
from fastweight._recall.compiled import is_compiled
from fastweight._recall.gate import cpu, portable
from fastweight._recall.lookup import Evidence
from fastweight._recall.spec import RecallSpec


@torch.no_grad()
def frozen_log_probs(
    logits: Tensor, context: Tensor, weights: Tensor, spec: RecallSpec, evidence: Evidence
) -> Tensor:
    values = _joined(logits, context)
    if not (runs_natively(values, weights) and is_compiled(spec)):
        return portable.log_probs_of_values(values, weights, spec, evidence)
    cpu.bind_gate(values, weights, spec, evidence.map(Tensor.contiguous))()
    return values[:, : -spec.gate_rows]


@torch.no_grad()
def frozen_token_losses(
    logits: Tensor,
    context: Tensor,
    weights: Tensor,
    spec: RecallSpec,
    evidence: Evidence,
    targets: Tensor,
) -> Tensor:
    values = _joined(logits, context)
    return _step(values, weights, spec, evidence).apply(values, evidence, targets, False)


def frozen_loss(
    logits: Tensor,
    context: Tensor,
    weights: Tensor,
    spec: RecallSpec,
    evidence: Evidence,
    targets: Tensor,
) -> Tensor:
    """The summed cross-entropy, with a gradient for `context` and `weights`."""

    def sum_and_gradients(context: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        values = _joined(logits, context)
        step = _step(values, weights, spec, evidence)
        losses = step.apply(values, evidence, targets, with_gradient=True)
        return losses.sum(), values[:, -spec.gate_rows :].clone(), step.grad_weights

    return LossWithGradients.apply(context, weights, sum_and_gradients)


def _joined(logits: Tensor, context: Tensor) -> Tensor:
    return torch.cat([logits.float(), context.float()], -1)


def _step(
    values: Tensor, weights: Tensor, spec: RecallSpec, evidence: Evidence
) -> portable.GateStep:
    is_native = runs_natively(values, weights) and is_compiled(spec)
    form = cpu.NativeStep if is_native else portable.GateStep
    return form(values.T, weights, spec, evidence)
