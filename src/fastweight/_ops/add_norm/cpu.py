"""The residual add and the norm, by the kernels of csrc/add_norm."""

import math
from typing import Any

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, dense, empty_like, sizes
from fastweight._ops.kernels import ACTIVATION_TYPES, ROWS_IN_A_BLOCK
from fastweight._ops.operators import define, define_differentiable
from fastweight._ops.second_derivatives import refuse_second_derivatives


def add_norm(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    # Drawn out here, so that the operator is a pure function and a traced graph draws afresh.
    seed = torch.randint(1 << 32, (), device=branch.device) if dropout else None
    return _add_norm(stream, branch, weight, dropout, seed)


def _check_shared(
    name: str, rows: Tensor, weight: Tensor, dropout: float, seed: Tensor | None
) -> None:
    (size,) = sizes("weight", weight, 1)
    check("weight", weight, (size,))
    check(name, rows, (*rows.shape[:-1], size), *ACTIVATION_TYPES)
    if not 0 <= dropout < 1 or (dropout and seed is None):
        raise InputError(f"A dropout of {dropout} must be in [0, 1), and needs a seed unless 0.")
    if seed is not None:
        check("seed", seed, (), torch.int64)


def _settings(rows: Tensor, dropout: float, seed: Tensor | None) -> tuple[float, ...]:
    is_bfloat16, (*leading, size) = rows.dtype == torch.bfloat16, rows.shape
    return is_bfloat16, math.prod(leading), size, float(dropout), 0 if seed is None else int(seed)


def _fake_forward(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float, seed: Tensor | None
) -> tuple[Tensor, ...]:
    """The sum, its norm, and the inverse RMS of each row."""
    shape = branch.shape
    _check_shared("branch", branch, weight, dropout, seed)
    if stream is not None:
        check("stream", stream, shape)
    return weight.new_empty(*shape), empty_like(branch), weight.new_empty(math.prod(shape[:-1]))


def _run_forward(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float, seed: Tensor | None
) -> tuple[Tensor, ...]:
    results = _fake_forward(stream, branch, weight, dropout, seed)
    inputs = dense(stream, branch, weight)
    kernels.call("add_norm_forward", *_settings(branch, dropout, seed), *inputs, out=results)
    return results


def _fake_backward(
    total: Tensor,
    weight: Tensor,
    inverse_rms: Tensor,
    grad_total: Tensor,
    grad_normed: Tensor,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, ...]:
    """The gradients of the stream, the branch and the weight."""
    shape = grad_normed.shape
    _check_shared("grad_normed", grad_normed, weight, dropout, seed)
    check("total", total, shape)
    check("inverse_rms", inverse_rms, (math.prod(shape[:-1]),))
    check("grad_total", grad_total, shape)
    return empty_like(total), empty_like(grad_normed), empty_like(weight)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    grad_stream, grad_branch, grad_weight = _fake_backward(*arguments)
    *tensors, dropout, seed = arguments
    inputs, settings = [x.contiguous() for x in tensors], _settings(grad_branch, dropout, seed)
    blocks = grad_weight.new_zeros(math.ceil(settings[1] / ROWS_IN_A_BLOCK), grad_weight.shape[0])
    kernels.call("add_norm_backward", *settings, *inputs, out=(grad_stream, grad_branch, blocks))
    return grad_stream, grad_branch, torch.sum(blocks, 0, out=grad_weight)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *inputs, forward = arguments
        total, normed, inverse_rms = forward(*inputs)
        _, _, weight, ctx.dropout, seed = inputs
        ctx.save_for_backward(total, weight, inverse_rms, seed)
        return total, normed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        *saved, seed = ctx.saved_tensors
        grad_stream, grad_branch, grad_weight = _backward(*saved, *grads, ctx.dropout, seed)
        grad_stream = grad_stream if ctx.needs_input_grad[0] else None
        return grad_stream, grad_branch, grad_weight, None, None, None


_add_norm = define_differentiable(
    "add_norm(Tensor? stream, Tensor branch, Tensor weight, float dropout, Tensor? seed)",
    _run_forward,
    _fake_forward,
    _AddNorm,
    outputs=2,
    saved=1,
)
_backward = define(
    "add_norm_backward(Tensor total, Tensor weight, Tensor inverse_rms, Tensor grad_total, "
    "Tensor grad_normed, float dropout, Tensor? seed) -> (Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
