"""Muon's approximate orthogonalisation."""

from collections.abc import Callable

from torch import Tensor

from fastweight._ops.forms import Forms
from fastweight._ops.newton_schulz import cpu, portable

_FORMS = Forms[Callable[[list[Tensor]], list[Tensor]]](portable.orthogonalise, cpu.orthogonalise)


def orthogonalise(matrices: list[Tensor], *, fit_in_cache: bool) -> list[Tensor]:
    """For each matrix USVᵀ, one close to UVᵀ. The kernel pays only if each fits a core's cache."""
    if not matrices:
        return []
    return _FORMS.pick(matrices[0], *matrices, fits=fit_in_cache)(matrices)
