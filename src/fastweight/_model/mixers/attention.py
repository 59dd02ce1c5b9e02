"""Softmax attention over a sliding window, the baseline that other mixers are measured against.

B is the batch, T the tokens, H the heads, D the head size and W the window.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweight._model.initialisation import random_matrix
from fastweight._model.shape import default_heads
from fastweight._ops.linear import linear

ROTARY_BASE = 1e4
NORM_EPSILON = 1e-6
# Queries go in chunks, each with only the keys that it can see, so the work is linear in T.
FEWEST_QUERIES, MOST_QUERIES = 64, 512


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
        batch, length, _ = x.shape
        projected = linear(x, self.project).unflatten(-1, (4, self.heads, self.head_size))
        q, k, v, gate = projected.unbind(2)
        q, k = _normalise(q) * self.query_gain.view(self.heads, -1), _normalise(k)
        filled = x.new_zeros(batch, dtype=torch.int64)
        if state is not None:
            k, v = torch.cat([state.keys, k], 1), torch.cat([state.values.to(v.dtype), v], 1)
            filled = state.filled
        past = k.shape[1] - length
        document_start = (past - filled)[:, None].expand(-1, length)
        if resets is not None:
            index = torch.arange(past, past + length, device=x.device)
            document_start = torch.where(resets, index, document_start).cummax(1).values
        mixed = self._attend(q, k, v, document_start)
        filled = (past + length - document_start[:, -1]).clamp(max=self.window)
        new_state = AttentionState(self._last_slots(k), self._last_slots(v).to(k.dtype), filled)
        return linear((mixed * F.silu(gate)).flatten(2), self.out), new_state

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, document_start: Tensor) -> Tensor:
        """The queries are those of the last keys. `document_start` [B, T] indexes the keys."""
        length, past = q.shape[1], k.shape[1] - q.shape[1]
        size = min(max(self.window, FEWEST_QUERIES), MOST_QUERIES)
        rotations = _rotations(min(k.shape[1], self.window + size), k)
        chunks = []
        for start in range(0, length, size):
            queries = slice(start, min(start + size, length))
            keys = slice(max(0, past + start - self.window + 1), past + queries.stop)
            index = torch.arange(keys.start, keys.stop, device=q.device)
            own = index[start - queries.stop :, None]
            first = document_start[:, queries, None].maximum(own - self.window + 1)
            # Only differences of position matter, so each chunk counts from its own first key.
            turns = rotations[: len(index)]
            attended = F.scaled_dot_product_attention(
                _rotate(q[:, queries], turns[-len(own) :]).to(v.dtype).transpose(1, 2),
                _rotate(k[:, keys], turns).to(v.dtype).transpose(1, 2),
                v[:, keys].transpose(1, 2),
                attn_mask=((first <= index) & (index <= own))[:, None],
            )
            chunks.append(attended.transpose(1, 2))
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)

    def _last_slots(self, x: Tensor) -> Tensor:
        missing = self.window - x.shape[1]
        return F.pad(x, (0, 0, 0, 0, missing, 0)) if missing > 0 else x[:, -self.window :]


def _normalise(x: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.rms_norm(x, x.shape[-1:], eps=NORM_EPSILON)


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
