"""The short causal convolution in plain PyTorch.

B is the batch, T the tokens and C the channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

TAPS = 4


def convolve(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    resets: Tensor,
    history: Tensor,
    backend: str = "portable",
) -> tuple[Tensor, Tensor]:
    """Filter each channel of `x` [B, T, C], never reaching back past a reset.

    The last of `taps` [TAPS, C] meets the current token. `history` [B, TAPS - 1, C] holds the
    inputs before `x`, and the second result is the next call's. An exported model passes
    `backend`, and has no other form to choose.
    """
    length = x.shape[1]
    joined = torch.cat([history, x], dim=1)
    document = F.pad(resets.cumsum(1), (TAPS - 1, 0))[..., None]
    out = taps[-1] * x if bias is None else torch.addcmul(bias, taps[-1], x)
    for tap in range(TAPS - 1):
        same = document[:, tap : tap + length] == document[:, TAPS - 1 :]
        out = out + taps[tap] * torch.where(same, joined[:, tap : tap + length], 0.0)
    return out, torch.where(document[:, length:] == document[:, -1:], joined[:, length:], 0.0)
