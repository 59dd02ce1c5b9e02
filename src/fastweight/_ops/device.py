"""Choosing the device to compute on."""

import torch

from fastweight._errors import InputError
from fastweight._progress import log


def choose_device(name: str | torch.device | None = None, gpu: int | None = None) -> torch.device:
    """Check a device such as "cuda:1" or, for None or "auto", take a CUDA device that works.

    Apple's MPS must be asked for: it has no kernels, and the CPU's beat plain PyTorch by far.

    `gpu` is the index of the CUDA device to take, whatever the name says.
    """
    available = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    present = [kind for kind, count in available.items() if count]
    is_automatic = name is None or name == "auto"
    try:
        automatic = "cuda" if available["cuda"] else "cpu"
        device = torch.device(automatic if name is None or is_automatic else name)
    except RuntimeError:
        device = None
    if device is not None and device.type == "cuda" and gpu is not None:
        name = device = torch.device("cuda", gpu)
    if device is None or (device.index or 0) >= available.get(device.type, 0):
        raise InputError(f"There is no device {str(name)!r} here. Use {' or '.join(present)}.")
    if device.type == "cuda" and (failure := _failure_to_start(device)):
        if not is_automatic:
            raise InputError(
                f"CUDA cannot start on {device} ({failure}). Check the driver, or give "
                "--device cpu."
            )
        log.warning("There is a GPU, but CUDA cannot start on it (%s). Using the CPU.", failure)
        return torch.device("cpu")
    return device


def _failure_to_start(device: torch.device) -> str | None:
    """The count of GPUs includes those with too old a driver, and those that others have taken."""
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None
