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
from fastweight._recall.compiled import number_of, numbered_spec
from fastweight._recall.gate.portable import GateStep, flattened
from fastweight._recall.lookup.cpu import check_evidence
from fastweight._recall.lookup.portable import Evidence
from fastweight._recall.spec import RecallSpec


def log_probs(hidden: Tensor, *rest: Any) -> Tensor:
    """Without a gradient."""
    return _log_probs(*_inputs(hidden, *rest)).unflatten(0, hidden.shape[:-1])


def gated_loss(*arguments: Any) -> Tensor:
    *inputs, targets = arguments
    return _gated_loss(*_inputs(*inputs), targets.flatten())


@torch.no_grad()
def gated_token_losses(*arguments: Any) -> Tensor:
    *inputs, targets = arguments
    return _token_losses(*_inputs(*inputs), targets.flatten()).view(targets.shape)


def _inputs(
    hidden: Tensor, head: Tensor, weights: Tensor, spec: RecallSpec, evidence: Evidence
) -> tuple[Any, ...]:
    return as_rows(hidden), head, weights, number_of(spec), spec.floor, *flattened(evidence)


def bind_gate(
    values: Tensor, weights: Tensor, spec: RecallSpec, evidence: Evidence
) -> Callable[[], None]:
    """A call that turns the logits in `values` [rows, vocab + gate_rows] into log-probabilities."""
    rows, width = sizes("values", values, 2)
    check("values", values, (rows, width))
    _check_gate(spec, rows, width, weights, *evidence)
    settings = (number_of(spec), False, rows, width - spec.gate_rows, spec.floor)
    return kernels.bind(
        "recall_gate", *settings, weights.contiguous(), *evidence, None, values, None, None
    )


def _check_gate(
    spec: RecallSpec, rows: int, width: int, weights: Tensor, *evidence: Tensor
) -> None:
    if width <= spec.gate_rows:
        raise InputError(f"The head must have more than the gate's {spec.gate_rows} rows.")
    check("weights", weights, (spec.gate_size(width - spec.gate_rows),))
    check_evidence(spec, (rows,), *evidence)


def _checked(
    hidden: Tensor, head: Tensor, weights: Tensor, number: int, floor: float, *rest: Tensor
) -> tuple[Tensor, RecallSpec, Evidence]:
    """What the gate takes of an operator's arguments. The rest are the evidence and any targets."""
    (rows, size), (width, _) = sizes("hidden", hidden, 2), sizes("head", head, 2)
    check("hidden", hidden, (rows, size), *ACTIVATION_TYPES)
    check("head", head, (width, size))
    _check_gate(spec := numbered_spec(number, floor), rows, width, weights, *rest[:4])
    for targets in rest[4:]:
        check("targets", targets, (rows,), torch.int64)
    return weights.contiguous(), spec, Evidence(*rest[:4])


def _fake_log_probs(hidden: Tensor, head: Tensor, *rest: Any) -> Tensor:
    _, spec, _ = _checked(hidden, head, *rest)
    return head.new_empty(hidden.shape[0], head.shape[0] - spec.gate_rows)


def _run_log_probs(hidden: Tensor, head: Tensor, *rest: Any) -> Tensor:
    weights, spec, evidence = _checked(hidden, head, *rest)
    values = multiply(hidden.contiguous(), head.to(hidden.dtype).T).float().contiguous()
    bind_gate(values, weights, spec, evidence.map(Tensor.contiguous))()
    return values[:, : -spec.gate_rows].clone(memory_format=torch.contiguous_format)


class NativeStep(GateStep):
    def apply(
        self, values: Tensor, evidence: Evidence, targets: Tensor, with_gradient: bool
    ) -> Tensor:
        (rows, width), weights, spec = values.shape, self.weights, self.spec
        losses, count = weights.new_empty(rows), math.ceil(rows / ROWS_IN_A_BLOCK)
        blocks = weights.new_zeros(count, len(weights)) if with_gradient else None
        is_bfloat16, vocab = values.dtype == torch.bfloat16, width - spec.gate_rows
        settings = (number_of(spec), is_bfloat16, rows, vocab, spec.floor)
        inputs = [each.contiguous() for each in (weights, *evidence, targets)]
        kernels.call("recall_gate", *settings, *inputs, values, out=(losses, blocks))
        if blocks is not None:
            self.grad_weights += blocks.sum(0)
        return losses


def _fake_losses(hidden: Tensor, head: Tensor, *rest: Any) -> Tensor:
    _checked(hidden, head, *rest)
    return head.new_empty(hidden.shape[0])


def _run_losses(hidden: Tensor, head: Tensor, *rest: Any) -> Tensor:
    step = NativeStep(head, *_checked(hidden, head, *rest))
    return ChunkedLoss(multiply, step).losses(hidden, head, rest[-1])


def _fake_forward(*inputs: Any) -> tuple[Tensor, ...]:
    _checked(*inputs)
    return inputs[1].new_empty(()), *map(empty_like, inputs[:3])


def _run_forward(hidden: Tensor, head: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    step = NativeStep(head, *_checked(hidden, head, *rest))
    return *ChunkedLoss(multiply, step).sum_and_gradients(hidden, head, rest[-1]), step.grad_weights


_INPUTS = (
    "Tensor hidden, Tensor head, Tensor weights, int spec, float floor, "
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
