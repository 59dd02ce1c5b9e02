"""The global gradient norm, and clipping that leaves infinities and NaNs to be seen.

Under FSDP2 every rank must make the same calls, and each gets the figure for the whole model.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fastweight._optim.checks import check_number
from fastweight._optim.sharding import local, sum_over_parts


def gradient_norm(parameters: Iterable[Tensor] | Tensor) -> Tensor:
    """The Euclidean norm of all the gradients taken as one vector."""
    return norm_of(gradients_of(parameters))


def clip_by_norm(parameters: Iterable[Tensor] | Tensor, max_norm: float) -> Tensor:
    """Scale the gradients down if their norm is above `max_norm`, and return the norm before."""
    gradients = gradients_of(parameters)
    norm = norm_of(gradients)
    limit_norm(gradients, norm, max_norm)
    return norm


def clip_by_value(parameters: Iterable[Tensor] | Tensor, limit: float) -> int:
    """Bring finite gradient entries within ±`limit`, and return how many were beyond it."""
    return int(limit_values(gradients_of(parameters), limit))


def gradients_of(parameters: Iterable[Tensor] | Tensor) -> list[Tensor]:
    if isinstance(parameters, Tensor):
        parameters = [parameters]
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


@torch.no_grad()
def norm_of(gradients: list[Tensor]) -> Tensor:
    if not gradients:
        return torch.zeros(())
    # Squares overflow in float16 from 256 up.
    double = any(gradient.dtype == torch.float64 for gradient in gradients)
    dtype = torch.float64 if double else torch.float32
    norms = torch._foreach_norm([local(gradient) for gradient in gradients], 2, dtype=dtype)
    return sum_over_parts(norms, gradients, power=2).sqrt()


@torch.no_grad()
def limit_norm(gradients: list[Tensor], norm: Tensor, max_norm: float) -> None:
    check_number("The limit on the gradient norm", max_norm, above=0)
    # Looking at the norm is free on a CPU. An accelerator would rather multiply by one than wait.
    if norm.is_cpu and not max_norm < norm.item() < math.inf:
        return
    factor = torch.where((norm > max_norm) & (norm < math.inf), max_norm / (norm + 1e-6), 1.0)
    by_device: dict[torch.device, list[Tensor]] = {}
    for gradient in gradients:
        by_device.setdefault(gradient.device, []).append(local(gradient))
    for device, parts in by_device.items():
        torch._foreach_mul_(parts, factor.to(device))


@torch.no_grad()
def limit_values(gradients: list[Tensor], limit: float) -> Tensor:
    """Clip, and return the count without waiting for the device."""
    check_number("The limit on gradient entries", limit, above=0)
    counts = []
    for part in map(local, gradients):
        magnitude = part.abs()
        beyond = (magnitude > limit) & (magnitude < math.inf)
        torch.where(beyond, part.clamp(-limit, limit), part, out=part)
        counts.append(beyond.count_nonzero())
    return sum_over_parts(counts, gradients) if counts else torch.tensor(0)
