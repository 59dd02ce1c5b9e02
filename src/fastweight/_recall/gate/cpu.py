"""Recall's gate by the kernel of csrc/recall_gate. portable.py explains the arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.head.portable import ChunkedLoss, LossWithGradients, as_rows
from fastweight._ops.kernels import ACTIVATION_TYPES, ROWS_IN_A_BLOCK
from fastweight._ops.linear.cpu import multiply
from fastweight._ops.operators import define, define_differentiable
from fastweight._recall.gate.portable import CONTEXT, SIZES, GateStep, flattened
from fastweight._recall.lookup.cpu import check_evidence
from fastweight._recall.lookup.portable import Evidence


def log_probs(
    hidden: Tensor, head: Tensor, weights: Tensor, floor: float, evidence: Evidence
) -> Tensor:
    """Without a gradient."""
    rows = _log_probs(as_rows(hidden), head, weights, floor, *flattened(evidence))
    return rows.unflatten(0, hidden.shape[:-1])


def gated_loss(
    hidden: Tensor, head: Tensor, weights: Tensor, floor: float, evidence: Evidence, targets: Tensor
) -> Tensor:
    return _gated_loss(
        as_rows(hidden), head, weights, floor, *flattened(evidence), targets.flatten()
    )


@torch.no_grad()
def gated_token_losses(
    hidden: Tensor, head: Tensor, weights: Tensor, floor: float, evidence: Evidence, targets: Tensor
) -> Tensor:
    losses = _token_losses(
        as_rows(hidden), head, weights, floor, *flattened(evidence), targets.flatten()
    )
    return losses.view(targets.shape)


def bind_gate(
    values: Tensor, weights: Tensor, floor: float, evidence: Evidence
) -> Callable[[], None]:
    """A call that turns the logits in `values` [rows, vocab + CONTEXT] into log-probabilities."""
    rows, width = sizes("values", values, 2)
    check("values", values, (rows, width))
    _check_gate(rows, width, weights, *evidence)
    settings = (False, rows, width - CONTEXT, floor)
    return kernels.bind(
        "recall_gate", *settings, weights.contiguous(), *evidence, None, values, None, None
    )


def _check_gate(rows: int, width: int, weights: Tensor, *evidence: Tensor) -> None:
    if width <= CONTEXT:
        raise InputError(f"The head must have more than the {CONTEXT} rows of the gate's context.")
    check("weights", weights, (sum(SIZES) + width - CONTEXT,))
    check_evidence((rows,), *evidence)


def _check(hidden: Tensor, head: Tensor, weights: Tensor, floor: float, *rest: Tensor) -> None:
    """The rest are the evidence and any targets."""
    (rows, size), (width, _) = sizes("hidden", hidden, 2), sizes("head", head, 2)
    check("hidden", hidden, (rows, size), *ACTIVATION_TYPES)
    check("head", head, (width, size))
    _check_gate(rows, width, weights, *rest[:4])
    for targets in rest[4:]:
        check("targets", targets, (rows,), torch.int64)


def _fake_log_probs(hidden: Tensor, head: Tensor, *rest: Any) -> Tensor:
    _check(hidden, head, *rest)
    return head.new_empty(hidden.shape[0], head.shape[0] - CONTEXT)


def _run_log_probs(
    hidden: Tensor, head: Tensor, weights: Tensor, floor: float, *evidence: Tensor
) -> Tensor:
    result = _fake_log_probs(hidden, head, weights, floor, *evidence)
    values = multiply(hidden.contiguous(), head.to(hidden.dtype).T).float().contiguous()
    bind_gate(values, weights, floor, Evidence(*evidence).map(Tensor.contiguous))()
    return result.copy_(values[:, :-CONTEXT])


class NativeStep(GateStep):
    def apply(
        self, values: Tensor, evidence: Evidence, targets: Tensor, with_gradient: bool
    ) -> Tensor:
        (rows, width), weights = values.shape, self.weights
        losses, count = weights.new_empty(rows), math.ceil(rows / ROWS_IN_A_BLOCK)
        blocks = weights.new_zeros(count, len(weights)) if with_gradient else None
        settings = (values.dtype == torch.bfloat16, rows, width - CONTEXT, self.floor)
        inputs = [each.contiguous() for each in (weights, *evidence, targets)]
        kernels.call("recall_gate", *settings, *inputs, values, out=(losses, blocks))
        if blocks is not None:
            self.grad_weights += blocks.sum(0)
        return losses


def _fake_losses(hidden: Tensor, head: Tensor, *rest: Any) -> Tensor:
    _check(hidden, head, *rest)
    return head.new_empty(hidden.shape[0])


def _run_losses(
    hidden: Tensor, head: Tensor, weights: Tensor, floor: float, *rest: Tensor
) -> Tensor:
    _check(hidden, head, weights, floor, *rest)
    step = NativeStep(head, weights, floor, Evidence(*rest[:-1]))
    return ChunkedLoss(multiply, step).losses(hidden, head, rest[-1])


def _fake_forward(*inputs: Any) -> tuple[Tensor, ...]:
    _check(*inputs)
    return inputs[1].new_empty(()), *map(empty_like, inputs[:3])


def _run_forward(
    hidden: Tensor, head: Tensor, weights: Tensor, floor: float, *rest: Tensor
) -> tuple[Tensor, ...]:
    _check(hidden, head, weights, floor, *rest)
    step = NativeStep(head, weights.contiguous(), floor, Evidence(*rest[:-1]))
    return *ChunkedLoss(multiply, step).sum_and_gradients(hidden, head, rest[-1]), step.grad_weights


_INPUTS = (
    "Tensor hidden, Tensor head, Tensor weights, float floor, "
    "Tensor candidates, Tensor hits, Tensor summary, Tensor recent"
)
_log_probs = define(f"gated_log_probs({_INPUTS}) -> Tensor", _run_log_probs, _fake_log_probs)
_token_losses = define(
    f"gated_token_losses({_INPUTS}, Tensor targets) -> Tensor", _run_losses, _fake_losses
)
_gated_loss = define_differentiable(
    f"gated_loss({_INPUTS}, Tensor targets)",
    _run_forward,
    _fake_forward,
    LossWithGradients,
    outputs=1,
    saved=3,
)
