"""The MLP as one operator, which lets the kernels of csrc/mlp work in place in both directions."""

import math

import torch
from torch import Tensor

from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.kernels import ACTIVATION_TYPES
from fastweight._ops.linear.cpu import as_matrix, multiply, multiply_rows
from fastweight._ops.linear.portable import compute_dtype
from fastweight._ops.operators import define, define_differentiable
from fastweight._ops.second_derivatives import saving_rule


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    dtype = compute_dtype(x)
    if not x.dtype == up.dtype == down.dtype == dtype:
        x, up, down = x.to(dtype), up.to(dtype), down.to(dtype)
    return _mlp(x.contiguous(), up, down)


def _check(x: Tensor, up: Tensor, down: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the output and of the activations."""
    (width, inputs), (outputs, _) = sizes("up", up, 2), sizes("down", down, 2)
    leading = x.shape[:-1]
    check("x", x, (*leading, inputs), *ACTIVATION_TYPES)
    check("up", up, (width, inputs), x.dtype)
    check("down", down, (outputs, width), x.dtype)
    return (*leading, outputs), (*leading, width)


def _fake_forward(x: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(shape) for shape in _check(x, up, down))


def _run_forward(x: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, ...]:
    *leading, width = _check(x, up, down)[1]
    hidden = multiply_rows(x.contiguous(), up)
    is_bfloat16 = x.dtype == torch.bfloat16
    kernels.call("squared_relu_forward", is_bfloat16, math.prod(leading), width, hidden)
    return multiply_rows(hidden, down), hidden


def _check_backward(x: Tensor, up: Tensor, down: Tensor, hidden: Tensor, grad: Tensor) -> None:
    out_shape, hidden_shape = _check(x, up, down)
    check("hidden", hidden, hidden_shape, x.dtype)
    check("grad", grad, out_shape, x.dtype)


def _fake_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    _check_backward(*tensors)
    return tuple(empty_like(x) for x in tensors[:3])


def _run_backward(
    x: Tensor, up: Tensor, down: Tensor, hidden: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    _check_backward(x, up, down, hidden, grad)
    rows, hidden, grad = as_matrix(x), as_matrix(hidden).contiguous(), as_matrix(grad)
    grad_hidden, is_bfloat16 = multiply(grad.contiguous(), down), x.dtype == torch.bfloat16
    kernels.call("squared_relu_backward", is_bfloat16, *hidden.shape, hidden, grad_hidden)
    grad_x = multiply(grad_hidden, up).view(x.shape)
    return grad_x, multiply(grad_hidden.T, rows).contiguous(), multiply(grad.T, hidden).contiguous()


_backward = define(
    "mlp_backward(Tensor x, Tensor up, Tensor down, Tensor hidden, Tensor grad) "
    "-> (Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
_RULE = saving_rule(_backward, reads=3, outputs=1)
_mlp = define_differentiable(
    "mlp(Tensor x, Tensor up, Tensor down)", _run_forward, _fake_forward, _RULE, outputs=1, saved=1
)
