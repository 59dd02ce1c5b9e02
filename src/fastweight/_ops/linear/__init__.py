"""Matrix products by whichever way is fastest on this processor.

Torch sends float32 to MKL, which is slow on AMD: it leaves AVX-512 unused, and with AVX2 it spends
a tenth of its time clearing the result and copying the factors.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweight._ops import kernels

Product = Callable[[Tensor, Tensor], Tensor]

# Below this many multiplications, the cost of the call outweighs the gain.
_SMALLEST_WORTH_DIVERTING = 1 << 22
# Each thread of the native product packs the right factor for itself, which few rows do not repay.
_FEWEST_ROWS_PER_THREAD = 128


def _by_onednn(a: Tensor, b: Tensor) -> Tensor:
    # oneDNN copies a left factor that is transposed, so give it the smaller one.
    if not a.is_contiguous() and b.numel() < a.numel():
        return torch.ops.mkldnn._linear_pointwise(b.T, a, None, "none", [], "").T
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


def _by_kernel(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_contiguous() or len(a) < _FEWEST_ROWS_PER_THREAD * torch.get_num_threads():
        return a @ b
    is_transposed, out = not b.is_contiguous(), a.new_empty(len(a), b.shape[1])
    stored = b.T.contiguous() if is_transposed else b
    kernels.call("matmul", len(a), *b.shape, is_transposed, a, stored, out)
    return out


@functools.cache
def _amd_instruction_set() -> str | None:
    cpu_info = Path("/proc/cpuinfo")
    is_amd = cpu_info.exists() and "AuthenticAMD" in cpu_info.read_text()
    return torch.backends.cpu.get_cpu_capability() if is_amd else None


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which a matrix product with `x` would run here."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _faster_product(a: Tensor, b: Tensor) -> Product | None:
    """None leaves `a @ b` to torch, and with it the complaint if the two do not match."""
    if not (
        a.is_cpu
        and b.is_cpu
        and a.numel() * b.shape[1] >= _SMALLEST_WORTH_DIVERTING
        and a.dtype == b.dtype == compute_dtype(a) == torch.float32
        and a.shape[-1] == len(b)
    ):
        return None
    if _amd_instruction_set() == "AVX512" and torch.backends.mkldnn.is_available():
        return _by_onednn
    if _amd_instruction_set() == "AVX2" and kernels.are_in_use("avx2"):
        return _by_kernel
    return None


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, outside autograd."""
    return (_faster_product(a, b) or torch.mm)(a, b)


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
    if _faster_product(x, weight.T) is None:
        return F.linear(x, weight)
    return _Linear.apply(x.reshape(-1, x.shape[-1]).contiguous(), weight).view(*x.shape[:-1], -1)
