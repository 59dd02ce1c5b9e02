"""The MLP as one operator, which lets the kernels of csrc/mlp work in place in both directions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweight._ops import kernels
from fastweight._ops.kernels import ACTIVATION_TYPES
from fastweight._ops.linear.cpu import multiply
from fastweight._ops.linear.portable import compute_dtype
from fastweight._ops.operators import check, define, define_differentiable, sizes


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    dtype = compute_dtype(x)
    out = _mlp(x.flatten(0, -2).to(dtype).contiguous(), up.to(dtype), down.to(dtype))
    return out.view(*x.shape[:-1], down.shape[0])


def _check(x: Tensor, up: Tensor, down: Tensor) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of the output and of the activations."""
    (rows, inputs), (outputs, width) = sizes("x", x, 2), sizes("down", down, 2)
    check("x", x, (rows, inputs), *ACTIVATION_TYPES)
    check("up", up, (width, inputs), x.dtype)
    check("down", down, (outputs, width), x.dtype)
    return (rows, outputs), (rows, width)


def _fake_forward(x: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(shape) for shape in _check(x, up, down))


def _run_forward(x: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, ...]:
    _, shape = _check(x, up, down)
    hidden = multiply(x.contiguous(), up.T)
    kernels.call("squared_relu_forward", x.dtype == torch.bfloat16, *shape, hidden)
    return multiply(hidden, down.T), hidden


def _check_backward(x: Tensor, up: Tensor, down: Tensor, hidden: Tensor, grad: Tensor) -> None:
    out_shape, hidden_shape = _check(x, up, down)
    check("hidden", hidden, hidden_shape, x.dtype)
    check("grad", grad, out_shape, x.dtype)


def _fake_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    _check_backward(*tensors)
    return tuple(x.new_empty(x.shape) for x in tensors[:3])


def _run_backward(
    x: Tensor, up: Tensor, down: Tensor, hidden: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    _check_backward(x, up, down, hidden, grad)
    hidden, grad_hidden = hidden.contiguous(), multiply(grad.contiguous(), down)
    is_bfloat16 = x.dtype == torch.bfloat16
    kernels.call("squared_relu_backward", is_bfloat16, *hidden.shape, hidden, grad_hidden)
    factors = ((grad_hidden, up), (grad_hidden.T, x), (grad.T, hidden))
    return tuple(multiply(a, b).contiguous() for a, b in factors)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        out, hidden = _forward(*inputs)
        ctx.save_for_backward(*inputs, hidden)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return _backward(*ctx.saved_tensors, grad)


_mlp, _forward = define_differentiable(
    "mlp(Tensor x, Tensor up, Tensor down)", _run_forward, _fake_forward, _Mlp, outputs=1, saved=1
)
_backward = define(
    "mlp_backward(Tensor x, Tensor up, Tensor down, Tensor hidden, Tensor grad) "
    "-> (Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
