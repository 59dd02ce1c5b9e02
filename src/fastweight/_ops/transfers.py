"""Copies between the host and a GPU that leave neither waiting for the other."""

import torch
from torch import Tensor


def runs_ahead(device: torch.device) -> bool:
    """Whether the host only queues the device's work, and so has time for other things."""
    return device.type == "cuda"


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to `device` from any other memory would first wait for all the queued work."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return pinned(tensor, device).to(device, non_blocking=runs_ahead(device))


class Readback:
    """Scalars on their way to the host. Reading them does not wait for work queued after this."""

    def __init__(self, *scalars: Tensor) -> None:
        device = scalars[0].device
        self._values = [each.to("cpu", non_blocking=runs_ahead(device)) for each in scalars]
        is_queued = device.type == "cuda"
        self._copied = torch.cuda.current_stream(device).record_event() if is_queued else None

    def values(self) -> list[float]:
        if self._copied is not None:
            self._copied.synchronize()
        return [each.item() for each in self._values]
