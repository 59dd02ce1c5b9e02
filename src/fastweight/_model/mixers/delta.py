"""The default mixer: fast weights that learn by the gated delta rule."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastweight._model.initialisation import random_matrix, start_as_lookup
from fastweight._ops.delta_mixer import HEAD_SIZE, TAPS, mix
from fastweight._ops.linear import linear


class LayerState(NamedTuple):
    """What a TTT layer remembers, in float32 whatever the precision."""

    history: Tensor
    """The convolution's last inputs, [B, 3, 3 * heads * 32]."""
    fast_weights: Tensor
    """One matrix per head, [B, heads, 32, 32]."""


class TTTLayer(nn.Module):
    """A drop-in for causal self-attention that has a state of constant size.

    Each head holds a 32×32 matrix of fast weights. For every token it takes one gradient step on
    ½‖Sᵀk − v‖², with a rate and a forget gate that the token chooses, and then reads Sᵀq.
    This is Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024). The output starts at zero, so the
    layer belongs on a residual branch.
    """

    def __init__(self, d_model: int, heads: int | None = None) -> None:
        super().__init__()
        self.heads = heads or max(1, d_model // HEAD_SIZE)
        width = self.heads * HEAD_SIZE
        self.project = random_matrix(4 * width + 2 * self.heads, d_model)
        self.taps = nn.Parameter(torch.empty(TAPS, 3 * width).uniform_(-0.5, 0.5))
        # The heads start with memories from twenty tokens long to about four hundred.
        # Once transformers has loaded a model, `linspace` may ignore the default device.
        forget = torch.linspace(6.0, 3.0, self.heads, device=self.taps.device)
        self.gate_bias = nn.Parameter(torch.cat([torch.zeros(self.heads), forget]))
        self.out = nn.Parameter(torch.zeros(d_model, width))
        self._start_as_lookup(width)

    @torch.no_grad()
    def _start_as_lookup(self, width: int) -> None:
        self.project[width : 2 * width] = self.project[:width]
        query, key, value = self.taps.split(width, dim=1)
        start_as_lookup(query, key)
        value[:-1], value[-1] = 0.3 * value[:-1], 0.7

    def forward(
        self, x: Tensor, state: LayerState | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, LayerState]:
        """Mix `x` [B, T, d_model], forgetting everything before each token marked in `resets`."""
        batch, length, _ = x.shape
        if length == 0:
            raise ValueError("The input must have at least one token.")
        if state is None:
            dtype = torch.promote_types(x.dtype, torch.float32)
            state = LayerState(
                x.new_zeros(batch, TAPS - 1, self.taps.shape[1], dtype=dtype),
                x.new_zeros(batch, self.heads, HEAD_SIZE, HEAD_SIZE, dtype=dtype),
            )
        if resets is None:
            resets = x.new_zeros(batch, length, dtype=torch.bool)
        mixed, *new_state = mix(linear(x, self.project), self.taps, self.gate_bias, resets, *state)
        return linear(mixed, self.out), LayerState(*new_state)
