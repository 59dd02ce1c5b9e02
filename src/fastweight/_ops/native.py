"""Autograd wrappers of the CPU kernels. Each computes what its namesake in portable.py does."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweight._ops import kernels
from fastweight._ops.linear import compute_dtype, matmul

HEAD_SIZE, TAPS = 32, 4
HEAD_SIZES = (32, 64, 128)
STORAGE_TYPES = (torch.float32, torch.bfloat16)
_RUN = 16  # kRun in recurrence.h
_BLOCK = 64  # kBlock in rowwise.cpp


def _is_bfloat16(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _checkpoints(state: Tensor, length: int, inputs: tuple[Tensor, ...]) -> Tensor | None:
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return None
    return state.new_empty(math.ceil(length / _RUN), *state.shape)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, checkpoints: Tensor | None, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, rate, log_forget, state = (x.contiguous() for x in tensors)
        inputs = (q, k, v, rate, log_forget.exp())
        out, state = torch.empty_like(v), _copy(state)
        kernels.call("delta_rule_forward", *q.shape, *inputs, state, out, checkpoints)
        ctx.save_for_backward(*inputs, checkpoints)
        return out, state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_state: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grads = [torch.empty_like(x) for x in saved[:-1]]
        above = (grad_out.contiguous(), _copy(grad_state))
        kernels.call("delta_rule_backward", *grad_out.shape, *saved, *above, *grads)
        return None, *grads, above[1]


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, rate: Tensor, log_forget: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    keys, values = state.shape[2:]
    size = min(size for size in HEAD_SIZES if size >= max(keys, values))
    if not keys == values == size:
        q, k, v = (F.pad(x, (0, size - x.shape[-1])) for x in (q, k, v))
        state = F.pad(state, (0, size - values, 0, size - keys))
    inputs = (q, k, v, rate, log_forget, state)
    out, state = _DeltaRule.apply(_checkpoints(state, q.shape[1], inputs), *inputs)
    if keys == values == size:
        return out, state
    return out[..., :values], state[..., :keys, :values]


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, checkpoints: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        *inputs, state = (x.contiguous() for x in tensors)
        projected, history = inputs[0], inputs[-1]
        batch, length, heads = *projected.shape[:2], state.shape[1]
        out = projected.new_empty(batch, length, heads * HEAD_SIZE)
        results = (out, torch.empty_like(history), torch.empty_like(state))
        ctx.sizes = (_is_bfloat16(projected), batch, length, heads)
        kernels.call("mixer_forward", *ctx.sizes, *inputs, state, *results, checkpoints)
        ctx.save_for_backward(*inputs, checkpoints)
        return results

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_out: Tensor, grad_history: Tensor, grad_state: Tensor
    ) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        projected = torch.empty_like(saved[0])
        taps, gate_bias = (x.new_empty(len(projected), *x.shape) for x in saved[1:3])
        history, state = _copy(grad_history), _copy(grad_state)
        grads = (grad_out.contiguous(), history, state, projected, taps, gate_bias)
        kernels.call("mixer_backward", *ctx.sizes, *saved, *grads)
        return None, projected, taps.sum(0), gate_bias.sum(0), None, history, state


def mix(
    projected: Tensor,
    taps: Tensor,
    gate_bias: Tensor,
    resets: Tensor,
    history: Tensor,
    state: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, length, _ = projected.shape
    heads = len(gate_bias) // 2
    channels = 3 * heads * HEAD_SIZE
    # These three come from the caller, and the kernel would read past the end of a wrong one.
    for name, tensor, shape, dtype in (
        ("resets", resets, (batch, length), torch.bool),
        ("the history", history, (batch, TAPS - 1, channels), torch.float32),
        ("the fast weights", state, (batch, heads, HEAD_SIZE, HEAD_SIZE), torch.float32),
    ):
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(
                f"{name} must be {dtype} {shape}, not {tensor.dtype} {tuple(tensor.shape)}"
            )
    inputs = (projected, taps, gate_bias, resets, history, state)
    return _Mix.apply(_checkpoints(state, length, inputs), *inputs)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float
    ) -> tuple[Tensor, Tensor]:
        branch = branch.contiguous()
        rows = branch.numel() // len(weight)
        seed = int(torch.randint(1 << 32, ())) if dropout else 0
        ctx.settings = (_is_bfloat16(branch), rows, len(weight), float(dropout), seed)
        total, normed = weight.new_empty(branch.shape), torch.empty_like(branch)
        inverse_rms = weight.new_empty(rows)
        inputs = (None if stream is None else stream.contiguous(), branch, weight)
        kernels.call("add_norm_forward", *ctx.settings, *inputs, total, normed, inverse_rms)
        ctx.save_for_backward(total, weight, inverse_rms)
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_total: Tensor, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, weight, inverse_rms = saved = ctx.saved_tensors
        above = (grad_total.contiguous(), grad_normed.contiguous())
        stream, branch = torch.empty_like(total), torch.empty_like(above[1])
        blocks = weight.new_zeros(math.ceil(len(inverse_rms) / _BLOCK), len(weight))
        kernels.call("add_norm_backward", *ctx.settings, *saved, *above, stream, branch, blocks)
        return stream if ctx.needs_input_grad[0] else None, branch, blocks.sum(0), None


def add_norm(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    return _AddNorm.apply(stream, branch, weight, dropout)


class _Mlp(torch.autograd.Function):
    """One node for the whole MLP, which lets the activation work in place in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        dtype = compute_dtype(x)
        x, up, down = x.to(dtype).contiguous(), up.to(dtype), down.to(dtype)
        hidden = matmul(x, up.T)
        kernels.call("squared_relu_forward", _is_bfloat16(hidden), *hidden.shape, hidden)
        ctx.save_for_backward(x, up, down, hidden)
        return matmul(hidden, down.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, up, down, hidden = ctx.saved_tensors
        with torch.autocast("cpu", enabled=False):  # The kernel needs both in the same type.
            inner = matmul(grad.contiguous(), down)
            kernels.call("squared_relu_backward", _is_bfloat16(x), *hidden.shape, hidden, inner)
            return matmul(inner, up), matmul(inner.T, x), matmul(grad.T, hidden)


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return _Mlp.apply(x.flatten(0, -2), up, down).view(x.shape)


def cross_entropy(logits: Tensor, targets: Tensor, with_gradient: bool) -> Tensor:
    """Each row's loss. `logits` is overwritten, with their gradient if that is asked for."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    settings = (_is_bfloat16(logits), *logits.shape, with_gradient)
    kernels.call("cross_entropy", *settings, targets.long().contiguous(), logits, losses)
    return losses


def handles(activations: Tensor, weight: Tensor) -> bool:
    return (
        activations.is_cpu
        and activations.dtype in STORAGE_TYPES
        and weight.dtype == torch.float32
        and compute_dtype(activations) in STORAGE_TYPES
        and kernels.library() is not None
    )


def orthogonalise(matrices: list[Tensor]) -> list[Tensor]:
    """Muon's Newton–Schulz steps, for small float32 matrices, which it may overwrite."""
    results = [matrix.float().contiguous() for matrix in matrices]
    largest_first = sorted(results, key=Tensor.numel, reverse=True)
    table = torch.tensor([(matrix.data_ptr(), *matrix.shape) for matrix in largest_first])
    kernels.call("orthogonalise_all", len(results), table)
    return results
