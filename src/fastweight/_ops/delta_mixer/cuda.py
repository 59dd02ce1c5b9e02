"""The delta mixer by Triton kernels. portable.py gives the shapes."""

from typing import Any

import torch
import triton
from torch import Tensor

from fastweight._ops.delta_mixer import convolution_kernels, portable, rule_kernels
from fastweight._ops.delta_mixer.cpu import check_inputs
from fastweight._ops.delta_mixer.portable import HEAD_SIZE, Results
from fastweight._ops.second_derivatives import differentiable_gradients
from fastweight._ops.triton_support import on_device_of

# Not tuned on a card yet.
CHUNK = 32
RULE_FORWARD = {"num_warps": 2, "num_stages": 2}
RULE_BACKWARD = {"num_warps": 4, "num_stages": 2}
CONVOLUTION = {"GROUPS": 4, "RUN": 64, "STAGES": 3, "num_warps": 1}


def mix(projected: Tensor, taps: Tensor, gate_bias: Tensor, *rest: Tensor) -> Results:
    inputs = [x.contiguous() for x in (projected, taps, gate_bias.float(), *rest)]
    check_inputs(*inputs, types=(projected.dtype,))
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return _Mix.apply(*inputs)
    return _forward(*inputs, saves=False)[0]


def _convolution_grid(batch: int, length: int, heads: int) -> tuple[int, int]:
    """The runs of tokens, and the programs that share each."""
    runs = batch * triton.cdiv(length, CONVOLUTION["RUN"])
    return runs, triton.cdiv(3 * heads, CONVOLUTION["GROUPS"])


def _forward(*inputs: Tensor, saves: bool) -> tuple[Results, list[Any]]:
    """The results, and what the backward pass needs besides the inputs."""
    projected, taps, gate_bias, resets, history, state = inputs
    (batch, length, _), heads = projected.shape, state.shape[1]
    qkv = projected.new_empty(batch, length, taps.shape[1])
    out = projected.new_empty(batch, length, heads * HEAD_SIZE)
    last_history, last_state = torch.empty_like(history), torch.empty_like(state)
    chunks = batch * heads * triton.cdiv(length, CHUNK)
    shapes = ((HEAD_SIZE, HEAD_SIZE), (CHUNK, CHUNK), (CHUNK, HEAD_SIZE))
    by_chunk = [projected.new_empty(chunks, *shape) if saves else None for shape in shapes]
    runs, across = _convolution_grid(batch, length, heads)
    with on_device_of(projected):
        convolution_kernels.convolution_forward[(runs * across,)](
            projected, taps, resets, history, qkv, last_history, length, heads, **CONVOLUTION
        )
        rule_kernels.rule_forward[(batch * heads,)](
            *(projected, qkv, gate_bias, resets, state, out, last_state, *by_chunk),
            *(length, heads, CHUNK),
            **RULE_FORWARD,
        )
    return (out, last_history, last_state), [qkv, *by_chunk]


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, saved = _forward(*inputs, saves=True)
        ctx.save_for_backward(*inputs, *saved)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return differentiable_gradients(portable.mix, saved[:6], grads)
        projected, taps, gate_bias, resets, history, state, qkv, *by_chunk = saved
        grad_out, grad_last_history, grad_last_state = (x.contiguous() for x in grads)
        (batch, length, _), heads = projected.shape, state.shape[1]
        grad_projected, grad_qkv, grad_history, grad_state = (
            torch.empty_like(x) for x in (projected, qkv, history, state)
        )
        # Each program has its own row: atomic adds would make the sums differ from run to run.
        runs, across = _convolution_grid(batch, length, heads)
        grad_taps, grad_bias = taps.new_empty(runs, *taps.shape), taps.new_empty(batch, 2 * heads)
        rule_kernels.rule_backward[(batch * heads,)](
            *(projected, qkv, gate_bias, resets, *by_chunk, grad_out, grad_last_state),
            *(grad_projected, grad_qkv, grad_state, grad_bias, length, heads, CHUNK),
            **RULE_BACKWARD,
        )
        convolution_kernels.convolution_backward[(runs * across,)](
            *(projected, taps, resets, history, grad_qkv, grad_last_history),
            *(grad_projected, grad_history, grad_taps, length, heads),
            **CONVOLUTION,
        )
        return grad_projected, grad_taps.sum(0), grad_bias.sum(0), None, grad_history, grad_state
