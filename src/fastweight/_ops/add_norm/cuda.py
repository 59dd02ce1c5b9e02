"""The residual add and the norm, by Triton kernels that hold whole rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastweight._ops.add_norm import portable
from fastweight._ops.argument_checks import dense
from fastweight._ops.second_derivatives import refuse_second_derivatives
from fastweight._ops.triton_math import inverse_rms
from fastweight._ops.triton_support import on_device_of

NORM_EPSILON = tl.constexpr(portable.NORM_EPSILON)
_TILE = 2048
_TILES_PER_BACKWARD_PROGRAM = 16


@triton.jit
def _dropped(
    x: tl.tensor, position: tl.tensor, seed: tl.tensor, DROPOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The mask is the same hash of the seed and the position as in csrc/add_norm."""
    if DROPOUT > 0:
        bits = position.to(tl.uint32) * 0x9E3779B1 + tl.load(seed).to(tl.uint32)
        bits = (bits ^ bits >> 16) * 0x85EBCA6B
        bits = (bits ^ bits >> 13) * 0xC2B2AE35
        x = tl.where(bits >= int(DROPOUT * 2**32), x / (1 - DROPOUT), 0.0)
    return x


@triton.jit
def _tile(
    index: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    rows = index.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    return rows * SIZE + columns, (rows < count) & (columns < SIZE)


@triton.jit(do_not_specialize=["count"])
def add_norm_forward(
    stream: tl.tensor, branch: tl.tensor, weight: tl.tensor, seed: tl.tensor, total: tl.tensor,
    normed: tl.tensor, count: tl.tensor, DROPOUT: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    at, exists = _tile(tl.program_id(0), count, SIZE, ROWS, COLUMNS)
    columns = tl.arange(0, COLUMNS)
    x = _dropped(tl.load(branch + at, exists, 0.0).to(tl.float32), at, seed, DROPOUT)
    if stream is not None:
        x += tl.load(stream + at, exists, 0.0)
    tl.store(total + at, x, exists)
    gain = tl.load(weight + columns, columns < SIZE, 0.0)
    tl.store(normed + at, x * inverse_rms(x, SIZE, NORM_EPSILON) * gain, exists)


@triton.jit(do_not_specialize=["count"])
def add_norm_backward(
    total: tl.tensor, weight: tl.tensor, seed: tl.tensor, grad_total: tl.tensor,
    grad_normed: tl.tensor, grad_stream: tl.tensor, grad_branch: tl.tensor,
    grad_weight_by_program: tl.tensor, count: tl.tensor, TILES: tl.constexpr, DROPOUT: tl.constexpr,
    SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, COLUMNS)
    gain = tl.load(weight + columns, columns < SIZE, 0.0)
    grad_gain = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tile in range(TILES):
        at, exists = _tile(tl.program_id(0) * TILES + tile, count, SIZE, ROWS, COLUMNS)
        x = tl.load(total + at, exists, 0.0)
        grad = tl.load(grad_normed + at, exists, 0.0).to(tl.float32)
        later = tl.load(grad_total + at, exists, 0.0) if grad_total is not None else 0.0
        scale = inverse_rms(x, SIZE, NORM_EPSILON)
        x *= scale
        grad_gain += grad * x
        grad *= gain
        grad = later + scale * (grad - x * (tl.sum(grad * x, 1, keep_dims=True) / SIZE))
        if grad_stream is not None:
            tl.store(grad_stream + at, grad, exists)
        tl.store(grad_branch + at, _dropped(grad, at, seed, DROPOUT), exists)
    to_weight = grad_weight_by_program + tl.program_id(0).to(tl.int64) * SIZE + columns
    tl.store(to_weight, tl.sum(grad_gain, 0), columns < SIZE)


def add_norm(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    seed = torch.randint(1 << 32, (), device=branch.device) if dropout else None
    return _AddNorm.apply(*dense(stream, branch, weight), dropout, seed)


def _settings(size: int, dropout: float) -> dict[str, Any]:
    columns = triton.next_power_of_2(size)
    rows, warps = max(1, _TILE // columns), 4 if columns <= _TILE else 16
    return {"DROPOUT": dropout, "SIZE": size, "ROWS": rows, "COLUMNS": columns, "num_warps": warps}


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        stream, branch, weight, dropout, seed = inputs
        total, normed = torch.empty_like(branch, dtype=weight.dtype), torch.empty_like(branch)
        count, ctx.settings = branch.numel() // len(weight), _settings(len(weight), dropout)
        with on_device_of(branch):
            add_norm_forward[(triton.cdiv(count, ctx.settings["ROWS"]),)](
                stream, branch, weight, seed, total, normed, count, **ctx.settings
            )
        ctx.set_materialize_grads(False)  # The last norm's sum goes nowhere.
        ctx.save_for_backward(total, weight, seed)
        ctx.dtype = branch.dtype
        return total, normed

    @staticmethod
    def backward(ctx: Any, grad_total: Any, grad_normed: Any) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        total, weight, seed = ctx.saved_tensors
        grad_branch = torch.empty_like(total, dtype=ctx.dtype)
        grad_stream = torch.empty_like(total) if ctx.needs_input_grad[0] else None
        grad_total = None if grad_total is None else grad_total.contiguous()
        grad_normed = grad_branch.zero_() if grad_normed is None else grad_normed.contiguous()
        count, tiles = total.numel() // len(weight), _TILES_PER_BACKWARD_PROGRAM
        programs = triton.cdiv(count, tiles * ctx.settings["ROWS"])
        grad_weight = weight.new_empty(programs, len(weight))
        add_norm_backward[(programs,)](
            *(total, weight, seed, grad_total, grad_normed, grad_stream, grad_branch, grad_weight),
            *(count, tiles),
            **ctx.settings,
        )
        return grad_stream, grad_branch, grad_weight.sum(0), None, None
