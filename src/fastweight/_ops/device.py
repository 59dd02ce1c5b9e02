"""Choosing the device to compute on."""

import torch

from fastweight._errors import InputError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Check a device such as "cuda:1" or, for None or "auto", pick the fastest there is."""
    available = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    present = [kind for kind, count in available.items() if count]
    if name is None or name == "auto":
        return torch.device(present[0])
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or (device.index or 0) >= available.get(device.type, 0):
        raise InputError(f"There is no device {str(name)!r} here. Use {' or '.join(present)}.")
    return device
