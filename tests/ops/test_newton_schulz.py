import pytest
import torch

from fastweight._ops.newton_schulz import cpu
from support.forms import INSTRUCTION_SETS, using_kernels, using_threads

SHAPES = [(1, 1), (5, 3), (40, 50), (64, 64), (130, 32), (33, 200)]


def by_singular_values(matrix):
    u, values, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (u * values @ vh).float()


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_the_kernel_applies_the_quintic_to_each_singular_value(instruction_set):
    torch.manual_seed(0)
    matrices = [torch.randn(shape) * torch.logspace(0, -3, shape[1]) for shape in SHAPES]
    results = []
    for threads in (1, 3):
        with using_kernels(instruction_set), using_threads(threads):
            results.append(cpu.orthogonalise([matrix.clone() for matrix in matrices]))
    assert all(map(torch.equal, *results))
    # Five steps multiply a small singular value, and so a rounding of 2**-24, by 3.4445**5 = 485.
    torch.testing.assert_close(
        results[0], list(map(by_singular_values, matrices)), atol=1e-4, rtol=0
    )


def test_zero_stays_zero(with_kernels):
    assert not cpu.orthogonalise([torch.zeros(8, 20)])[0].any()
