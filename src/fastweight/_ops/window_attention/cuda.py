"""Attention from an empty cache, as in training, by Triton kernels. portable.py has the shapes."""

from typing import Any

import torch
import triton
from torch import Tensor

from fastweight._ops.second_derivatives import refuse_second_derivatives
from fastweight._ops.triton_support import on_device_of
from fastweight._ops.window_attention import portable
from fastweight._ops.window_attention.attention_kernels import (
    attention_backward_keys,
    attention_backward_queries,
    attention_forward,
    rotate_queries_and_keys,
)
from fastweight._ops.window_attention.portable import Cache

# Not tuned on a card yet.
FORWARD = {"ROWS": 128, "STEP": 64, "num_warps": 4, "num_stages": 2}
BACKWARD_QUERIES = {"ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 2}
BACKWARD_KEYS = {"ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 2}
# For heads of more than 128 bytes, where those would not fit in the shared memory of every card.
SMALL_TILES = {"ROWS": 32, "STEP": 32, "num_warps": 4, "num_stages": 1}


def attend(
    projected: Tensor, query_gain: Tensor, resets: Tensor | None, window: int
) -> tuple[Tensor, Cache]:
    batch, length = projected.shape[:2]
    empty = projected.new_zeros(batch, dtype=torch.int64)
    starts = portable.document_starts(resets, empty, 0, length)
    first_key = starts.maximum(torch.arange(length, device=starts.device) - window + 1)
    out = _Attend.apply(
        projected.contiguous(), query_gain.contiguous(), first_key.int().contiguous()
    )
    k, v = projected[:, -window:, 1], projected[:, -window:, 2]
    return out, portable.new_cache(portable.normalise(k), v, length - starts[:, -1], window)


def _layout(projected: Tensor, tiles: dict[str, int]) -> tuple[int, dict[str, int]]:
    """The number of programs, and the kernel's keyword arguments."""
    batch, length, _, heads, size = projected.shape
    padded = max(16, triton.next_power_of_2(size))
    if "STEP" in tiles and padded * projected.element_size() > 128:
        tiles = SMALL_TILES
    sizes = {"length": length, "HEADS": heads, "SIZE": size, "PADDED": padded}
    return batch * heads * triton.cdiv(length, tiles["ROWS"]), sizes | tiles


def _launch(kernel: Any, tiles: dict[str, int], projected: Tensor, *tensors: Tensor) -> None:
    programs, keywords = _layout(projected, tiles)
    with on_device_of(projected):
        kernel[(programs,)](projected, *tensors, **keywords)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, query_gain: Tensor, first_key: Tensor) -> Tensor:
        batch, length, _, heads, size = projected.shape
        # Positions count from the first token, so far angles need float64 to be right.
        turns = portable.rotations(length, size, torch.float64, projected.device)
        turns = torch.view_as_real(turns).float()
        qk = projected.new_empty(batch, length, 2, heads, size)
        out, attended = (projected.new_empty(batch, length, heads, size) for _ in range(2))
        log_totals = turns.new_empty(batch, heads, length)
        _launch(rotate_queries_and_keys, {"ROWS": 64}, projected, query_gain, turns, qk)
        _launch(attention_forward, FORWARD, projected, qk, first_key, out, attended, log_totals)
        ctx.save_for_backward(projected, query_gain, turns, qk, first_key, attended, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        refuse_second_derivatives()
        projected, _, turns, qk, first_key, attended, log_totals = saved = ctx.saved_tensors
        batch, length, _, heads, size = projected.shape
        grad_projected, grad_attended, mean_grads = (
            torch.empty_like(x) for x in (projected, attended, log_totals)
        )
        programs, keywords = _layout(projected, BACKWARD_QUERIES)
        grad_gain = turns.new_empty(batch, heads, programs // (batch * heads), keywords["PADDED"])
        results = (grad_projected, grad_gain, grad_attended, mean_grads)
        _launch(
            attention_backward_queries, BACKWARD_QUERIES, *saved, grad_out.contiguous(), *results
        )
        keys = torch.arange(length, dtype=torch.int32, device=first_key.device).repeat(batch, 1)
        query_stop = torch.searchsorted(first_key, keys, right=True, out_int32=True)
        inputs = (projected, turns, qk, query_stop, log_totals, grad_attended, mean_grads)
        _launch(attention_backward_keys, BACKWARD_KEYS, *inputs, grad_projected)
        return grad_projected, grad_gain.sum((0, 2))[:, :size], None
