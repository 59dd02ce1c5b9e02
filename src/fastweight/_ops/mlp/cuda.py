"""The MLP with Triton kernels for its squared ReLU, which work in place in both directions."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastweight._ops.linear.portable import compute_dtype
from fastweight._ops.second_derivatives import refuse_second_derivatives
from fastweight._ops.triton_support import on_device_of

_BLOCK = 2048


@triton.jit
def squared_relu_forward(hidden: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(hidden + at, at < count).to(tl.float32)
    tl.store(hidden + at, tl.where(x < 0, 0.0, x * x), at < count)  # A NaN must stay one.


@triton.jit
def squared_relu_backward(
    hidden: tl.tensor, grad: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The slope is twice the root of the output, so the input need not be kept."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slope = 2 * tl.sqrt(tl.load(hidden + at, at < count).to(tl.float32))
    tl.store(grad + at, slope * tl.load(grad + at, at < count), at < count)


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    dtype = compute_dtype(x)
    rows = _Mlp.apply(x.flatten(0, -2).to(dtype), up.to(dtype), down.to(dtype))
    return rows.unflatten(0, x.shape[:-1])


def _launch(kernel: Any, *tensors: Tensor) -> None:
    count = tensors[0].numel()
    with on_device_of(tensors[0]):
        kernel[(triton.cdiv(count, _BLOCK),)](*tensors, count, _BLOCK)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        hidden = x @ up.T
        _launch(squared_relu_forward, hidden)
        ctx.save_for_backward(x, up, down, hidden)
        return hidden @ down.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        refuse_second_derivatives()
        x, up, down, hidden = ctx.saved_tensors
        grad_hidden = (grad @ down).to(hidden.dtype)
        _launch(squared_relu_backward, hidden, grad_hidden)
        return grad_hidden @ up, grad_hidden.T @ x, grad.T @ hidden
