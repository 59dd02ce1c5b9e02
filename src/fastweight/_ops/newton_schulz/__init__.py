"""Muon's approximate orthogonalisation."""

from torch import Tensor

from fastweight._ops import native
from fastweight._ops.newton_schulz import portable


def orthogonalise(matrices: list[Tensor], *, fit_in_cache: bool) -> list[Tensor]:
    """It may overwrite `matrices`. The CPU kernel pays only if each fits a core's cache."""
    if fit_in_cache and all(native.handles(matrix, matrix) for matrix in matrices):
        return native.orthogonalise(matrices)
    return portable.orthogonalise(matrices)
