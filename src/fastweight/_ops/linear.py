"""Matrix products through whichever of torch's CPU libraries is faster on this processor."""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this many multiplications, oneDNN's cost per call outweighs its speed.
_SMALLEST_FOR_ONEDNN = 1 << 22


@functools.cache
def _onednn_is_faster() -> bool:
    """Torch sends float32 to MKL, which leaves AVX-512 unused on AMD and so runs at half speed."""
    cpu_info = Path("/proc/cpuinfo")
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and cpu_info.exists()
        and "AuthenticAMD" in cpu_info.read_text()
    )


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which a matrix product with `x` would run here."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _suits_onednn(x: Tensor, columns: int) -> bool:
    return (
        x.is_cpu
        and x.numel() * columns >= _SMALLEST_FOR_ONEDNN
        and compute_dtype(x) == torch.float32
        and _onednn_is_faster()
    )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, outside autograd."""
    if not _suits_onednn(a, b.shape[1]):
        return a @ b
    # oneDNN copies a left factor that is transposed, so give it the smaller one.
    if not a.is_contiguous() and b.numel() < a.numel():
        return torch.ops.mkldnn._linear_pointwise(b.T, a, None, "none", [], "").T
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul(x, weight.T)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return matmul(grad.contiguous(), weight), matmul(grad.T, x)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if not _suits_onednn(x, weight.shape[0]):
        return F.linear(x, weight)
    return _Linear.apply(x.reshape(-1, x.shape[-1]).contiguous(), weight).view(*x.shape[:-1], -1)
