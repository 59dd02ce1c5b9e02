"""Adding a branch to the residual stream, with dropout, and the RMS norm of the sum."""

from torch import Tensor

from fastweight._ops import native
from fastweight._ops.add_norm import portable


def add_norm(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    form = native if native.handles(branch, weight) else portable
    return form.add_norm(stream, branch, weight, dropout)
