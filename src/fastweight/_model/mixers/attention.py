"""Softmax attention over a sliding window, the baseline that other mixers are measured against.

B is the batch, T the tokens, H the heads, D the head size and W the window.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fastweight._model.initialisation import random_matrix
from fastweight._model.shape import default_heads
from fastweight._ops.linear import linear

ROTARY_BASE = 1e4
NORM_EPSILON = 1e-6
# Queries go in chunks, each with only the keys that it can see, so the work is linear in T.
_FEWEST_QUERIES, _MOST_QUERIES = 64, 512


class AttentionState(NamedTuple):
    keys: Tensor
    """The last W, [B, W, H, D]. They are normalised but not rotated, so they have no position."""
    values: Tensor
    filled: Tensor
    """How many of the last slots belong to the current document, [B]."""


class Attention(nn.Module):
    """With rotary positions, QK norm and an output gate. It never looks back past a reset."""

    def __init__(self, d_model: int, heads: int | None, window: int) -> None:
        super().__init__()
        self.heads = heads or default_heads(d_model)
        self.head_size = max(2, d_model // self.heads // 2 * 2)  # Rotation takes pairs.
        self.window = window
        width = self.heads * self.head_size
        self.project = random_matrix(4 * width, d_model)
        # Normalised queries and keys cannot sharpen the softmax by growing. This gain can.
        self.query_gain = nn.Parameter(torch.ones(width))
        self.out = nn.Parameter(torch.zeros(d_model, width))

    def forward(
        self, x: Tensor, state: AttentionState | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, AttentionState]:
        q, k, v, gate = linear(x, self.project).unflatten(-1, (4, self.heads, -1)).unbind(2)
        q, k = _normalise(q) * self.query_gain.view(self.heads, -1), _normalise(k)
        filled = q.new_zeros(q.shape[0], dtype=torch.int64)
        if state is not None:
            keys, values, filled = state
            k, v = torch.cat([keys, k], 1), torch.cat([values.to(v.dtype), v], 1)
        starts = _document_starts(resets, filled, k.shape[1] - q.shape[1], q.shape[1])
        mixed = _attend_in_chunks(q, k, v, starts, self.window) * F.silu(gate)
        filled = (k.shape[1] - starts[:, -1]).clamp(max=self.window)
        state = AttentionState(self._last_slots(k), self._last_slots(v).to(k.dtype), filled)
        return linear(mixed.flatten(2), self.out), state

    def _last_slots(self, x: Tensor) -> Tensor:
        missing = self.window - x.shape[1]
        return F.pad(x, (0, 0, 0, 0, missing, 0)) if missing > 0 else x[:, -self.window :]


def _normalise(x: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.rms_norm(x, x.shape[-1:], eps=NORM_EPSILON)


def _document_starts(resets: Tensor | None, filled: Tensor, past: int, length: int) -> Tensor:
    """[B, T]: the index of the key with which each token's document starts, after `past` keys."""
    starts = (past - filled)[:, None].expand(-1, length)
    if resets is None:
        return starts
    index = torch.arange(past, past + length, device=resets.device)
    return torch.where(resets, index, starts).cummax(1).values


def _attend_in_chunks(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, window: int) -> Tensor:
    """The queries are those of the last keys."""
    length, past = q.shape[1], k.shape[1] - q.shape[1]
    size = min(max(window, _FEWEST_QUERIES), _MOST_QUERIES)
    turns = _rotations(min(k.shape[1], window + size), k)
    attend = _attend_repeatably if _trains_on_a_gpu(q) else _attend
    chunks = []
    for start in range(0, length, size):
        queries = slice(start, min(start + size, length))
        keys = slice(max(0, past + start - window + 1), past + queries.stop)
        # Only differences of position matter, so each chunk counts from its own first key.
        first = starts[:, queries] - keys.start
        chunks.append(attend(q[:, queries], k[:, keys], v[:, keys], first, turns, window))
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)


def _attend(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, turns: Tensor, window: int) -> Tensor:
    index, turns = torch.arange(k.shape[1], device=q.device), turns[: k.shape[1]]
    own = index[-q.shape[1] :, None]
    first = starts[..., None].maximum(own - window + 1)
    return F.scaled_dot_product_attention(
        _rotate(q, turns[-q.shape[1] :]).to(v.dtype).transpose(1, 2),
        _rotate(k, turns).to(v.dtype).transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=((first <= index) & (index <= own))[:, None],
    ).transpose(1, 2)


def _trains_on_a_gpu(q: Tensor) -> bool:
    return q.is_cuda and q.requires_grad


def _attend_repeatably(*arguments: Any) -> Tensor:
    """Torch's fused GPU kernels sum gradients in no fixed order, so no run would resume exactly.

    Its plain backend would keep every score, so those are computed again in the backward pass.
    """

    def plain(*arguments: Any) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            return _attend(*arguments)

    return checkpoint(plain, *arguments, use_reentrant=False, preserve_rng_state=False)


def _rotations(length: int, like: Tensor) -> Tensor:
    """[length, 1, D / 2]: the complex unit by which each pair of channels turns at a position."""
    pairs = like.shape[-1] // 2
    positions, steps = (
        torch.arange(count, dtype=like.dtype, device=like.device) for count in (length, pairs)
    )
    angles = positions[:, None, None] * ROTARY_BASE ** (-steps / pairs)
    return torch.polar(torch.ones_like(angles), angles)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)
