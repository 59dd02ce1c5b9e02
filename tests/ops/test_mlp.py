import pytest
import torch

from fastweight._ops.mlp import cpu, portable
from support.accuracy import check, each_type


@each_type
@pytest.mark.parametrize(("rows", "size"), [(5, 7), (300, 96)])
def test_mlp(each_library, dtype, rows, size):
    shapes = ((2, rows, size), (3 * size, size), (size, 3 * size))
    check(cpu.mlp, portable.mlp, [torch.randn(shape).to(dtype) for shape in shapes], dtype)
