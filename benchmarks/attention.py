"""fastweight with softmax attention in place of the TTT mixer, and nothing else changed.

`run` is the `fastweight` command with that model as `ttt`.
The layer has rotary positions, normalised queries and keys, the mixer's output gate and torch's
fused attention. Past the training window it attends to a sliding window of that length.
"""

import functools
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweight.__main__ import main
from fastweight._config import Settings
from fastweight._model import ttt
from fastweight._ops.delta_mixer import HEAD_SIZE
from fastweight._ops.linear import linear
from fastweight._plan.recipe import Recipe


@functools.lru_cache(8)
def rotations(length: int) -> Tensor:
    with torch.inference_mode(False):
        angles = torch.outer(torch.arange(length), 1e4 ** -torch.linspace(0, 1, HEAD_SIZE // 2))
        return torch.polar(torch.ones_like(angles), angles)[:, None]


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    normed = F.rms_norm(x.float(), (HEAD_SIZE,)).unflatten(-1, (-1, 2))
    return torch.view_as_real(torch.view_as_complex(normed) * turns).flatten(-2).to(x.dtype)


class Attention(nn.Module):
    """Its state holds the last keys and values, and which of them are of the current document."""

    def __init__(self, d_model: int, window: int | None) -> None:
        super().__init__()
        self.window = Recipe(Settings(window=window), "cpu", None).window(d_model)
        self.project = ttt._matrix(4 * d_model, d_model)
        self.out = nn.Parameter(torch.zeros(d_model, d_model))

    def forward(
        self, x: Tensor, state: ttt.LayerState | None, resets: Tensor
    ) -> tuple[Tensor, ttt.LayerState]:
        length = x.shape[1]
        projected = linear(x, self.project).unflatten(-1, (4, -1, HEAD_SIZE))
        q, k, v, gate = projected.unbind(2)
        document = resets.cumsum(1)
        if state is not None:
            old_k, old_v = state.history.unbind(1)
            k, v = torch.cat([old_k, k], dim=1), torch.cat([old_v, v], dim=1)
            document = torch.cat([state.fast_weights, document], dim=1)
        mask = None
        # As in nanoGPT, a training window is plainly causal, which is attention's fastest path.
        if not self.training:
            back = torch.arange(k.shape[1])[-length:, None] - torch.arange(k.shape[1])
            same = document[:, -length:, None] == document[:, None]
            mask = (same & (back >= 0) & (back < self.window))[:, None]
        turns = rotations(k.shape[1])
        heads = (rotate(q, turns[-length:]), rotate(k, turns), v)
        mixed = F.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in heads), attn_mask=mask, is_causal=mask is None
        )
        out = linear((mixed.transpose(1, 2) * F.silu(gate)).flatten(2), self.out)
        recent = slice(-self.window, None)
        history = torch.stack([k[:, recent].detach(), v[:, recent].detach()], dim=1)
        return out, ttt.LayerState(history, document[:, recent] - document[:, -1:])


def run(started: float) -> None:
    """`started` is from before torch was imported, which must count against `--time`."""
    window = int(sys.argv[sys.argv.index("--window") + 1]) if "--window" in sys.argv else None
    ttt.TTTLayer = functools.partial(Attention, window=window)
    # These two know the TTT mixer's weights by name, and neither is what is being compared.
    from fastweight._cli import train

    train._sample = lambda result: ""
    train.command_started = lambda: started
    main()
