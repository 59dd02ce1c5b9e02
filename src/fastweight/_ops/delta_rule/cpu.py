"""The gated delta rule by the kernels of csrc/delta_rule."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.delta_rule import portable
from fastweight._ops.operators import define, define_differentiable
from fastweight._ops.second_derivatives import saving_rule

HEAD_SIZES = (32, 64, 128)
_CHUNK = 16  # kChunk in csrc/common/recurrence.h


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, rate: Tensor, log_forget: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    keys, values = state.shape[2:]
    size = min([size for size in HEAD_SIZES if size >= max(keys, values)])
    is_padded = not keys == values == size
    if is_padded:
        q, k, v = (F.pad(x, (0, size - x.shape[-1])) for x in (q, k, v))
        state = F.pad(state, (0, size - values, 0, size - keys))
    # Made contiguous out here, the copies serve the backward pass too.
    out, state = _delta_rule(*(x.contiguous() for x in (q, k, v, rate, log_forget, state)))
    return (out[..., :values], state[..., :keys, :values]) if is_padded else (out, state)


def checkpoints_shape(batch: int, length: int, heads: int, size: int) -> tuple[int, ...]:
    """The states that a forward pass saves: one before each chunk of tokens."""
    return batch, heads, (length + _CHUNK - 1) // _CHUNK, size, size


def _check(*inputs: Tensor) -> None:
    q, k, v, rate, forget, state = inputs
    batch, _, heads, size = shape = sizes("q", q, 4)
    if size not in HEAD_SIZES:
        raise InputError(f"The head size must be one of {HEAD_SIZES}, not {size}.")
    check("q", q, shape)
    check("k", k, shape)
    check("v", v, shape)
    check("rate", rate, shape[:3])
    check("The forget gate", forget, shape[:3])
    check("The state", state, (batch, heads, size, size))


def _fake_forward(*inputs: Tensor) -> tuple[Tensor, ...]:
    """The output and the last state, then the forget gate and the checkpoints."""
    _check(*inputs)
    q, *_, log_forget, state = inputs
    shapes = (q.shape, state.shape, log_forget.shape, checkpoints_shape(*q.shape))
    return tuple(q.new_empty(shape) for shape in shapes)


def _run_forward(*inputs: Tensor, saves: bool = True) -> tuple[Tensor, ...]:
    _check(*inputs)
    q, k, v, rate, log_forget = (x.contiguous() for x in inputs[:-1])
    out, state = empty_like(q), inputs[-1].clone(memory_format=torch.contiguous_format)
    forget = log_forget.exp()
    checkpoints = q.new_empty(checkpoints_shape(*q.shape)) if saves else None
    kernels.call("delta_rule_forward", *q.shape, q, k, v, rate, forget, state, out, checkpoints)
    return (out, state) if checkpoints is None else (out, state, forget, checkpoints)


def _fake_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    *inputs, checkpoints, grad_out, grad_state = tensors
    _check(*inputs, grad_state)
    check("checkpoints", checkpoints, checkpoints_shape(*inputs[0].shape))
    check("grad_out", grad_out, inputs[0].shape)
    return tuple(empty_like(x) for x in (*inputs, grad_state))


def _run_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    *grads, grad_state = _fake_backward(*tensors)
    grad_state.copy_(tensors[-1])
    inputs = [x.contiguous() for x in tensors[:-1]]
    kernels.call("delta_rule_backward", *inputs[0].shape, *inputs, grad_state, *grads)
    return *grads, grad_state


_backward = define(
    "delta_rule_backward(Tensor q, Tensor k, Tensor v, Tensor rate, Tensor forget, "
    "Tensor checkpoints, Tensor grad_out, Tensor grad_state) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
_delta_rule = define_differentiable(
    "delta_rule(Tensor q, Tensor k, Tensor v, Tensor rate, Tensor log_forget, Tensor state)",
    _run_forward,
    _fake_forward,
    saving_rule(_backward, reads=4, outputs=2, definition=portable.delta_rule),
    outputs=2,
    saved=2,
    inference=lambda *inputs: _run_forward(*inputs, saves=False),
)
