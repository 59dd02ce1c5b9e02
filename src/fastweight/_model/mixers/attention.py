"""Softmax attention over a sliding window, the baseline that other mixers are measured against.

B is the batch, T the tokens, H the heads, D the head size and W the window.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastweight._model.initialisation import random_matrix
from fastweight._model.shape import default_heads
from fastweight._ops.linear import linear
from fastweight._ops.window_attention import attend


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
        projected = linear(x, self.project).unflatten(-1, (4, self.heads, self.head_size))
        gain = self.query_gain.view(self.heads, -1)
        mixed, cache = attend(projected, gain, resets, state, self.window)
        return linear(mixed.flatten(2), self.out), AttentionState(*cache)
