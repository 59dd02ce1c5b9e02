"""The Newton–Schulz steps by the kernel of csrc/newton_schulz, one matrix to a thread."""

import torch
from torch import Tensor

from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.operators import define


def _fake(matrices: list[Tensor]) -> list[Tensor]:
    for matrix in matrices:
        check("Each matrix", matrix, sizes("Each matrix", matrix, 2))
    return [empty_like(matrix) for matrix in matrices]


def _run(matrices: list[Tensor]) -> list[Tensor]:
    results = list(map(Tensor.copy_, _fake(matrices), matrices))
    largest_first = sorted(results, key=Tensor.numel, reverse=True)
    table = torch.tensor([(kernels.address(x), *x.shape) for x in largest_first], device="cpu")
    kernels.call("orthogonalise_all", len(results), table)
    return results


orthogonalise = define("orthogonalise(Tensor[] matrices) -> Tensor[]", _run, _fake)
