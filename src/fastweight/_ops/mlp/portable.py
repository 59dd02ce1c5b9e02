"""The MLP in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    hidden = F.relu(F.linear(x, up))
    return F.linear(hidden * hidden, down)
