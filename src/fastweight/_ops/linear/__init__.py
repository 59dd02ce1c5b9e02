"""Matrix products by whichever way is fastest on this processor."""

from torch import Tensor

from fastweight._ops.forms import is_transformed
from fastweight._ops.linear import cpu, portable
from fastweight._ops.linear.portable import compute_dtype, without_autocast

__all__ = ["compute_dtype", "linear", "matmul", "without_autocast"]


def _is_diverted(a: Tensor, b: Tensor) -> bool:
    """oneDNN needs none of our kernels, so the usual rule of `Forms` does not apply."""
    return cpu.may_beat_torch(a, b) and compute_dtype(a) == a.dtype and not is_transformed()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices."""
    return (cpu if _is_diverted(a, b) else portable).matmul(a, b)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return (cpu if _is_diverted(x, weight.T) else portable).linear(x, weight)
