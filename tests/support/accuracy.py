"""How near a fast form must come to its definition in float64."""

import pytest
import torch

from support.forms import assert_all_close, results_and_gradients

# As shares of a tensor's largest entry. The instruction sets differ only in the order of their sums
# and in fusing multiplications with additions, and neither bound depends on that.
TOLERANCE = {
    torch.float32: 3e-5,  # No result is more than about 500 roundings of 2**-24 from its inputs.
    torch.bfloat16: 2e-2,  # Up to five values on the way are stored, each rounded by 2**-8.
}
each_type = pytest.mark.parametrize("dtype", TOLERANCE)


def check(function, definition, inputs, dtype):
    exact = results_and_gradients(definition, inputs, torch.float64)
    assert_all_close(results_and_gradients(function, inputs), exact, TOLERANCE[dtype])
