"""Adding a branch to the residual stream, with dropout, and the RMS norm of the sum."""

from torch import Tensor

from fastweight._ops.add_norm import cpu, portable
from fastweight._ops.forms import Forms


def _on_cuda(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    from fastweight._ops.add_norm import cuda

    return cuda.add_norm(stream, branch, weight, dropout)


_FORMS = Forms(portable.add_norm, cpu.add_norm, _on_cuda)


def add_norm(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    return _FORMS.pick(branch, stream, weight)(stream, branch, weight, dropout)
