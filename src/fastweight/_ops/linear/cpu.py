"""Float32 matrix products by oneDNN or by the kernel of csrc/linear, where those beat torch.

Torch sends float32 to MKL, which is slow on AMD: it leaves AVX-512 unused, and with AVX2 it spends
a tenth of its time clearing the result and copying the factors.
"""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.operators import Operator, define, define_differentiable

# Below this many multiplications, the cost of the call outweighs the gain.
_SMALLEST_WORTH_DIVERTING = 1 << 22
# Each thread of the native product packs the right factor for itself, which few rows do not repay.
_FEWEST_ROWS_PER_THREAD = 128


@functools.cache
def _amd_instruction_set() -> str | None:
    cpu_info = Path("/proc/cpuinfo")
    is_amd = cpu_info.exists() and "AuthenticAMD" in cpu_info.read_text()
    return torch.backends.cpu.get_cpu_capability() if is_amd else None


@kernels.constant_when_compiled
def _faster_library() -> str | None:
    if _amd_instruction_set() == "AVX512" and torch.backends.mkldnn.is_available():
        return "onednn"
    return "kernel" if _amd_instruction_set() == "AVX2" and kernels.is_loaded("avx2") else None


def is_large(a: Tensor, columns: int) -> bool:
    """Whether the product of `a` and a matrix with so many columns is worth taking from torch."""
    return a.numel() * columns >= _SMALLEST_WORTH_DIVERTING


def may_beat_torch(a: Tensor, b: Tensor, inner: int) -> bool:
    """False leaves their product to torch, and with it the complaint if they do not match."""
    return (
        a.is_cpu
        and b.is_cpu
        and a.dtype == b.dtype == torch.float32
        and a.layout == b.layout == torch.strided
        and a.shape[-1] == inner
        and _faster_library() is not None
    )


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` inside an operator that has checked them. The result may be transposed in memory."""
    (rows, inner), columns = a.shape, b.shape[1]
    library = _faster_library() if is_large(a, columns) and a.dtype == torch.float32 else None
    if library == "onednn":
        # oneDNN copies a left factor that is transposed, so give it the smaller one.
        if not a.is_contiguous() and b.numel() < a.numel():
            return torch.ops.mkldnn._linear_pointwise(b.T, a, None, "none", [], "").T
        return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    if library and a.is_contiguous() and rows >= _FEWEST_ROWS_PER_THREAD * torch.get_num_threads():
        is_transposed, out = not b.is_contiguous(), a.new_empty(rows, columns)
        stored = b.T.contiguous() if is_transposed else b
        kernels.call("matmul", rows, inner, columns, is_transposed, a, stored, out=(out,))
        return out
    if torch.is_autocast_enabled("cpu"):  # With `out`, it cannot change the result's type.
        return torch.mm(a, b, out=a.new_empty(rows, columns))
    return torch.mm(a, b)


def multiply_rows(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for a contiguous `x` [..., d], as `multiply` computes it."""
    if not (is_large(x, weight.shape[0]) or torch.is_autocast_enabled("cpu")):
        return F.linear(x, weight)  # For one token, the views below cost more than the product.
    return multiply(as_matrix(x), weight.T).view(*x.shape[:-1], weight.shape[0])


def as_matrix(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def _check_matmul(a: Tensor, b: Tensor) -> tuple[int, int]:
    (rows, inner), (_, columns) = sizes("a", a, 2), sizes("b", b, 2)
    check("a", a, (rows, inner))
    check("b", b, (inner, columns))
    return rows, columns


def _fake_matmul(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(_check_matmul(a, b))


def _run_matmul(a: Tensor, b: Tensor) -> Tensor:
    _check_matmul(a, b)
    return multiply(a, b).contiguous()


def _check_linear(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    """The shape of the output."""
    (outputs, inputs), leading = sizes("weight", weight, 2), x.shape[:-1]
    check("x", x, (*leading, inputs))
    check("weight", weight, (outputs, inputs))
    return *leading, outputs


def _fake_linear(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(_check_linear(x, weight))


def _run_linear(x: Tensor, weight: Tensor) -> Tensor:
    shape = _check_linear(x, weight)
    # Autograd would not let the caller change a view in place.
    return multiply(as_matrix(x).contiguous(), weight.T).resize_(shape)


def _fake_backward(x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    check("grad", grad, _check_linear(x, weight))
    return empty_like(x), empty_like(weight)


def _run_backward(x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    check("grad", grad, _check_linear(x, weight))
    grad = as_matrix(grad)
    grad_x = multiply(grad.contiguous(), weight).view(x.shape)
    return grad_x, multiply(grad.T, as_matrix(x)).contiguous()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, forward: Operator) -> Tensor:
        ctx.save_for_backward(x, weight)
        return forward(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # Second derivatives are wanted, as `F.linear` has them.
            return grad @ weight, as_matrix(grad).T @ as_matrix(x), None
        return *_backward(x, weight, grad), None


matmul = define("matmul(Tensor a, Tensor b) -> Tensor", _run_matmul, _fake_matmul)
linear = define_differentiable(
    "linear(Tensor x, Tensor weight)", _run_linear, _fake_linear, _Linear, outputs=1
)
_backward = define(
    "linear_backward(Tensor x, Tensor weight, Tensor grad) -> (Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
