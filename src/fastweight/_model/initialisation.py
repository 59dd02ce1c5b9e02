"""First values for weights."""

import torch
from torch import nn


def random_matrix(rows: int, columns: int) -> nn.Parameter:
    """Uniform, at the scale that `nn.Linear` uses."""
    return nn.Parameter(torch.empty(rows, columns).uniform_(-(columns**-0.5), columns**-0.5))
