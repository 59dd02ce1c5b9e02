"""Adding a branch to the residual stream, with dropout, and the RMS norm of the sum."""

from collections.abc import Callable

from torch import Tensor

from fastweight._ops.add_norm import cpu, portable
from fastweight._ops.forms import Forms
from fastweight._ops.triton_support import checked_on_first_use


def _on_cuda(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    from fastweight._ops.add_norm import cuda

    return cuda.add_norm(stream, branch, weight, dropout)


def _example(random: Callable[..., Tensor]) -> list[object]:
    return [random(70, 96), random(70, 96), random(96), 0.0]


_FORMS = Forms(
    portable.add_norm,
    cpu.add_norm,
    checked_on_first_use("The norm", _on_cuda, portable.add_norm, _example),
)


def add_norm(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    return _FORMS.pick(branch, stream, weight)(stream, branch, weight, dropout)
