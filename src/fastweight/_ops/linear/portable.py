"""Matrix products in plain PyTorch, and the type in which they run."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor

linear = F.linear
matmul = torch.mm


def _autocast_device(x: Tensor) -> str | None:
    """The type of the device of `x`, if autocast is on there. Torch refuses to say for meta."""
    device = "cpu" if x.is_cpu else x.device.type  # Making a `device` takes a microsecond.
    return device if device != "meta" and torch.is_autocast_enabled(device) else None


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which a matrix product with `x` would run here."""
    device = _autocast_device(x)
    return torch.get_autocast_dtype(device) if device else x.dtype


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """Turn autocast off for the device of `x`, which may be the meta device."""
    device = _autocast_device(x)
    return torch.autocast(device, enabled=False) if device else contextlib.nullcontext()
