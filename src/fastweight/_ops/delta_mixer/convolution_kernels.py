"""Triton kernels for the delta mixer's convolution, its SiLU, and the norm of queries and keys.

A program walks through a run of tokens for a few groups of 32 channels, and keeps the last three
inputs in registers. So each input is read once, and a reset only has to clear those registers.
"""

import triton
import triton.language as tl

from fastweight._ops.delta_mixer import portable

SIZE = tl.constexpr(portable.HEAD_SIZE)
UNIT_EPSILON = tl.constexpr(portable.UNIT_EPSILON)


@triton.jit
def _place(
    length: tl.tensor, HEADS: tl.constexpr, GROUPS: tl.constexpr, RUN: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This program's sequence, first token and groups. Neighbours read neighbouring channels."""
    across: tl.constexpr = (3 * HEADS + GROUPS - 1) // GROUPS
    run, runs = tl.program_id(0) // across, tl.cdiv(length, RUN)
    groups = tl.program_id(0) % across * GROUPS + tl.arange(0, GROUPS)[:, None]
    return (run // runs).to(tl.int64), run % runs * RUN, groups


@triton.jit
def _load_three(pointers: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    first = tl.load(pointers, mask, 0.0)
    return first, tl.load(pointers + stride, mask, 0.0), tl.load(pointers + 2 * stride, mask, 0.0)


@triton.jit
def _inverse_length(x: tl.tensor, is_normalised: tl.tensor) -> tl.tensor:
    return tl.where(is_normalised, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + UNIT_EPSILON), 1.0)


@triton.jit(do_not_specialize=["length"])
def convolution_forward(
    projected: tl.tensor, taps: tl.tensor, resets: tl.tensor, history: tl.tensor, qkv: tl.tensor,
    last_history: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    RUN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 3 * HEADS * SIZE
    ROW: tl.constexpr = HEADS * (4 * SIZE + 2)
    sequence, start, groups = _place(length, HEADS, GROUPS, RUN)
    channels, exists = groups * SIZE + tl.arange(0, SIZE), groups < 3 * HEADS
    in_history = sequence * 3 * CHANNELS + channels
    tap3, tap2, tap1 = _load_three(taps + channels, CHANNELS, exists)
    tap0 = tl.load(taps + 3 * CHANNELS + channels, exists, 0.0)
    x3, x2, x1 = _load_three(history + in_history, CHANNELS, exists)  # Later runs shift it out.
    stop = tl.minimum(start + RUN, length)
    for t in tl.range(tl.maximum(start - 3, 0), stop, num_stages=STAGES):
        token = sequence * length + t
        x0 = tl.load(projected + token * ROW + channels, exists, 0.0).to(tl.float32)
        if tl.load(resets + token):
            x1, x2, x3 = tl.zeros_like(x0), tl.zeros_like(x0), tl.zeros_like(x0)
        mixed = tap0 * x0 + tap1 * x1 + tap2 * x2 + tap3 * x3
        y = mixed * tl.sigmoid(mixed)
        y *= _inverse_length(y, groups < 2 * HEADS)
        if t >= start:
            tl.store(qkv + token * CHANNELS + channels, y, exists)
        x3, x2, x1 = x2, x1, x0
    if stop == length:
        tl.store(last_history + in_history, x3, exists)
        tl.store(last_history + in_history + CHANNELS, x2, exists)
        tl.store(last_history + in_history + 2 * CHANNELS, x1, exists)


@triton.jit
def _store_input_gradient(
    grad: tl.tensor, t: tl.tensor, in_projected: tl.tensor, in_history: tl.tensor, mask: tl.tensor,
    ROW: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """The inputs before the first token are the history."""
    if t >= 0:
        tl.store(in_projected + tl.cast(t, tl.int64) * ROW, grad, mask)
    else:
        tl.store(in_history + (t + 3) * CHANNELS, grad, mask)


@triton.jit(do_not_specialize=["length"])
def convolution_backward(
    projected: tl.tensor, taps: tl.tensor, resets: tl.tensor, history: tl.tensor,
    grad_qkv: tl.tensor, grad_last_history: tl.tensor, grad_projected: tl.tensor,
    grad_history: tl.tensor, grad_taps_by_run: tl.tensor, length: tl.tensor, HEADS: tl.constexpr,
    GROUPS: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """An input's gradient is complete three tokens later, so a run stores those three earlier."""
    CHANNELS: tl.constexpr = 3 * HEADS * SIZE
    ROW: tl.constexpr = HEADS * (4 * SIZE + 2)
    sequence, start, groups = _place(length, HEADS, GROUPS, RUN)
    channels, exists = groups * SIZE + tl.arange(0, SIZE), groups < 3 * HEADS
    in_history = sequence * 3 * CHANNELS + channels
    to_projected = grad_projected + sequence * length * ROW + channels
    to_history = grad_history + in_history
    tap3, tap2, tap1 = _load_three(taps + channels, CHANNELS, exists)
    tap0 = tl.load(taps + 3 * CHANNELS + channels, exists, 0.0)
    x3, x2, x1 = _load_three(history + in_history, CHANNELS, exists)  # Later runs shift it out.
    zero = tl.zeros_like(x1)
    grad_x1, grad_x2, grad_x3 = zero, zero, zero
    grad_tap0, grad_tap1, grad_tap2, grad_tap3 = zero, zero, zero, zero
    reach = 3  # How many of the earlier inputs no reset has cleared.
    stop = tl.minimum(start + RUN, length)
    for t in tl.range(tl.maximum(start - 6, 0), stop, num_stages=STAGES):
        token = sequence * length + t
        x0 = tl.load(projected + token * ROW + channels, exists, 0.0).to(tl.float32)
        grad = tl.load(grad_qkv + token * CHANNELS + channels, exists, 0.0).to(tl.float32)
        if tl.load(resets + token):
            x1, x2, x3, reach = zero, zero, zero, 0
        mixed = tap0 * x0 + tap1 * x1 + tap2 * x2 + tap3 * x3
        sigmoid = tl.sigmoid(mixed)
        y = mixed * sigmoid
        inverse = _inverse_length(y, groups < 2 * HEADS)
        along = tl.where(groups < 2 * HEADS, tl.sum(grad * y, 1, keep_dims=True), 0.0)
        grad = inverse * (grad - y * (along * inverse * inverse)) * (sigmoid + y * (1 - sigmoid))

        grad_x1 += tl.where(reach >= 1, tap1 * grad, 0.0)
        grad_x2 += tl.where(reach >= 2, tap2 * grad, 0.0)
        grad_x3 += tl.where(reach >= 3, tap3 * grad, 0.0)
        if t >= start:
            _store_input_gradient(grad_x3, t - 3, to_projected, to_history, exists, ROW, CHANNELS)
            grad_tap0 += grad * x0
            grad_tap1 += grad * x1
            grad_tap2 += grad * x2
            grad_tap3 += grad * x3
        grad_x3, grad_x2, grad_x1 = grad_x2, grad_x1, tap0 * grad
        x3, x2, x1, reach = x2, x1, x0, reach + 1

    run = sequence * tl.cdiv(length, RUN) + start // RUN
    to_taps = grad_taps_by_run + run * 4 * CHANNELS + channels
    tl.store(to_taps, grad_tap3, exists)
    tl.store(to_taps + CHANNELS, grad_tap2, exists)
    tl.store(to_taps + 2 * CHANNELS, grad_tap1, exists)
    tl.store(to_taps + 3 * CHANNELS, grad_tap0, exists)
    if stop == length:
        later3, later2, later1 = _load_three(grad_last_history + in_history, CHANNELS, exists)
        grad_x3 += tl.where(reach >= 3, later3, 0.0)
        grad_x2 += tl.where(reach >= 2, later2, 0.0)
        grad_x1 += later1
        _store_input_gradient(grad_x3, stop - 3, to_projected, to_history, exists, ROW, CHANNELS)
        _store_input_gradient(grad_x2, stop - 2, to_projected, to_history, exists, ROW, CHANNELS)
        _store_input_gradient(grad_x1, stop - 1, to_projected, to_history, exists, ROW, CHANNELS)
