"""The residual add and the norm in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

NORM_EPSILON = 1e-5


def add_norm(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    """Add a branch to the residual stream. Returns the stream and its RMS norm."""
    total = F.dropout(branch.to(weight.dtype), dropout)
    if stream is not None:
        total = stream + total
    return total, F.rms_norm(total, weight.shape, weight, NORM_EPSILON).to(branch.dtype)
