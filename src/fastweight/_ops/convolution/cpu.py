"""The short causal convolution by the kernels of csrc/convolution. portable.py gives the shapes."""

import torch
from torch import Tensor

from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.convolution import portable
from fastweight._ops.convolution.portable import TAPS
from fastweight._ops.operators import define, define_differentiable
from fastweight._ops.second_derivatives import saving_rule


def _fake_forward(
    x: Tensor, taps: Tensor, bias: Tensor, resets: Tensor, history: Tensor
) -> tuple[Tensor, Tensor]:
    batch, length, channels = sizes("x", x, 3)
    check("x", x, (batch, length, channels))
    check("taps", taps, (TAPS, channels))
    check("bias", bias, (channels,))
    check("resets", resets, (batch, length), torch.bool)
    check("the history", history, (batch, TAPS - 1, channels))
    return empty_like(x), empty_like(history)


def _run_forward(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    results = _fake_forward(*inputs)
    dense = [each.contiguous() for each in inputs]
    kernels.call("convolution_forward", *inputs[0].shape, *dense, out=results)
    return results


def _fake_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The gradients of all the inputs but `resets`."""
    x, taps, bias, resets, history, grad_out, grad_history = tensors
    grad_x, grad_past = _fake_forward(x, taps, bias, resets, history)
    check("grad_out", grad_out, x.shape)
    check("grad_history", grad_history, history.shape)
    return grad_x, empty_like(taps), empty_like(bias), grad_past


def _run_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    x, taps, bias, history = grads = _fake_backward(*tensors)
    # One row per sequence, so that the sums do not depend on which thread finished first.
    taps_rows, bias_rows = (each.new_empty(x.shape[0], *each.shape) for each in (taps, bias))
    dense = [each.contiguous() for each in tensors]
    kernels.call("convolution_backward", *x.shape, *dense, out=(x, taps_rows, bias_rows, history))
    torch.sum(taps_rows, 0, out=taps)
    torch.sum(bias_rows, 0, out=bias)
    return grads


_INPUTS = "Tensor x, Tensor taps, Tensor bias, Tensor resets, Tensor history"
_backward = define(
    f"convolution_backward({_INPUTS}, Tensor grad_out, Tensor grad_history) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
_RULE = saving_rule(_backward, reads=5, outputs=2, definition=portable.convolve)
convolve = define_differentiable(
    f"convolution({_INPUTS})", _run_forward, _fake_forward, _RULE, outputs=2
)
