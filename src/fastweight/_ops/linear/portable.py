"""Matrix products in plain PyTorch, and the type in which they run."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor

linear = F.linear
matmul = torch.mm


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which a matrix product with `x` would run here."""
    device = "cpu" if x.is_cpu else x.device.type  # Making a `device` takes a microsecond.
    is_autocast = not x.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast else x.dtype


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """Turn autocast off for the device of `x`. Torch's own switch refuses the meta device."""
    return contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
