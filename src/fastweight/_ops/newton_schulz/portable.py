"""Muon's approximate orthogonalisation: X ← aX + (bA + cA²)X with A = XXᵀ, five times."""

from collections import defaultdict

import torch
from torch import Tensor

from fastweight._ops.linear.portable import without_autocast

# Keller Jordan's quintic. It gives up convergence for a steep slope at zero: every singular value
# above about 0.002 of the Frobenius norm ends between 0.68 and 1.21.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
SMALLEST_NORM = 1e-12


def orthogonalise(matrices: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    """For each matrix USVᵀ, a new one close to UVᵀ. By default bfloat16 on CUDA, else float32."""
    tall = [matrix.shape[0] > matrix.shape[1] for matrix in matrices]
    results = [matrix.mT if flip else matrix for matrix, flip in zip(matrices, tall, strict=True)]
    batches = defaultdict(list)
    for index, wide in enumerate(results):
        batches[wide.shape, wide.device].append(index)
    for (_, device), indices in batches.items():
        default = torch.bfloat16 if device.type == "cuda" else torch.float32
        with without_autocast(results[indices[0]]):
            batch = torch.stack([results[index] for index in indices])
            batch = _orthogonalise_wide(batch, dtype or default)
        for index, wide in zip(indices, batch.unbind(), strict=True):
            results[index] = wide.mT if tall[index] else wide
    return results


def _orthogonalise_wide(batch: Tensor, dtype: torch.dtype) -> Tensor:
    """[matrices, rows, columns] with rows <= columns. Overwrites its argument."""
    batch = batch.float()
    batch /= torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True).clamp_min_(SMALLEST_NORM)
    batch = batch.to(dtype)
    # With r = columns / rows, single steps cost 10r + 5 square products in all, and runs of two and
    # three cost 4r + 14. The Gram matrix squares the condition number, and a run amplifies its
    # rounding errors: float32 loses a digit in one run of five, and bfloat16 has none to spare.
    oblong = batch.shape[2] > 1.5 * batch.shape[1]
    for steps in (2, 3) if oblong and dtype == torch.float32 else (1, 1, 1, 1, 1):
        batch = _multiplier(torch.bmm(batch, batch.mT), steps).bmm(batch)
    return batch


def _multiplier(gram: Tensor, steps: int) -> Tensor:
    """The small square matrix by which `steps` steps multiply X, from XXᵀ alone."""
    a, b, c = COEFFICIENTS
    first = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    first.diagonal(dim1=1, dim2=2).add_(a)
    if steps == 1:
        return first
    return _multiplier(first.bmm(gram).bmm(first), steps - 1).bmm(first)
