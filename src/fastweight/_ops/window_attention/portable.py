"""Softmax attention over a sliding window, in plain PyTorch.

B is the batch, T the tokens, H the heads, D the head size and W the window.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

ROTARY_BASE = 1e4
NORM_EPSILON = 1e-6
# Queries go in chunks, each with only the keys that it can see, so the work is linear in T.
FEWEST_QUERIES, MOST_QUERIES = 64, 512

Cache = tuple[Tensor, Tensor, Tensor]
"""The last keys and values [B, W, H, D], and how many belong to the current document [B]."""


def attend(
    projected: Tensor, query_gain: Tensor, resets: Tensor | None, cache: Cache | None, window: int
) -> tuple[Tensor, Cache]:
    """All of the mixer between its two projections. Returns the output [B, T, H, D] and the cache.

    `projected` [B, T, 4, H, D] holds q, k, v and the output gate, and `query_gain` is [H, D].
    """
    q, k, v, gate = projected.unbind(2)
    q, k = normalise(q) * query_gain, normalise(k)
    filled = q.new_zeros(q.shape[0], dtype=torch.int64)
    if cache is not None:
        keys, values, filled = cache
        k, v = torch.cat([keys, k], 1), torch.cat([values.to(v.dtype), v], 1)
    starts = document_starts(resets, filled, k.shape[1] - q.shape[1], q.shape[1])
    mixed = _attend_in_chunks(q, k, v, starts, window)
    return mixed * F.silu(gate), new_cache(k, v, k.shape[1] - starts[:, -1], window)


def document_starts(resets: Tensor | None, filled: Tensor, past: int, length: int) -> Tensor:
    """[B, T]: the index of the key with which each token's document starts, after `past` keys."""
    starts = (past - filled)[:, None].expand(-1, length)
    if resets is None:
        return starts
    index = torch.arange(past, past + length, device=resets.device)
    return torch.where(resets, index, starts).cummax(1).values


def new_cache(k: Tensor, v: Tensor, document_length: Tensor, window: int) -> Cache:
    def last_slots(x: Tensor) -> Tensor:
        missing = window - x.shape[1]
        return F.pad(x, (0, 0, 0, 0, missing, 0)) if missing > 0 else x[:, -window:]

    return last_slots(k), last_slots(v).to(k.dtype), document_length.clamp(max=window)


def _attend_in_chunks(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, window: int) -> Tensor:
    """The queries are those of the last keys."""
    length, past = q.shape[1], k.shape[1] - q.shape[1]
    size = min(max(window, FEWEST_QUERIES), MOST_QUERIES)
    all_turns = rotations(min(k.shape[1], window + size), k.shape[-1], k.dtype, k.device)
    chunks = []
    for start in range(0, length, size):
        queries = slice(start, min(start + size, length))
        keys = slice(max(0, past + start - window + 1), past + queries.stop)
        index = torch.arange(keys.start, keys.stop, device=q.device)
        own = index[start - queries.stop :, None]
        first = starts[:, queries, None].maximum(own - window + 1)
        # Only differences of position matter, so each chunk counts from its own first key.
        turns = all_turns[: len(index)]
        attended = F.scaled_dot_product_attention(
            _rotate(q[:, queries], turns[-len(own) :]).to(v.dtype).transpose(1, 2),
            _rotate(k[:, keys], turns).to(v.dtype).transpose(1, 2),
            v[:, keys].transpose(1, 2),
            attn_mask=((first <= index) & (index <= own))[:, None],
        )
        chunks.append(attended.transpose(1, 2))
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)


def normalise(x: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.rms_norm(x, x.shape[-1:], eps=NORM_EPSILON)


def rotations(length: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[length, 1, D / 2]: the complex unit by which each pair of channels turns at a position."""
    pairs = size // 2
    positions, steps = (torch.arange(n, dtype=dtype, device=device) for n in (length, pairs))
    angles = positions[:, None, None] * ROTARY_BASE ** (-steps / pairs)
    return torch.polar(torch.ones_like(angles), angles)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)
