"""Running the Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from support.forms import assert_all_close, results_and_gradients

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")

# As shares of a tensor's largest entry.
TOLERANCE = {
    torch.float32: 5e-5,  # As on a CPU, but a GPU's exponentials and roots are two bits coarser.
    torch.float16: 4e-3,  # Up to eight operands on the way are rounded by 2**-11,
    torch.bfloat16: 3e-2,  # or by 2**-8.
}
# The interpreter computes bfloat16 wrongly. Float16 takes the same path through the kernels.
each_type = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)], ids=str
)


def check(kernel, definition, inputs, dtype, slack=1):
    exact = results_and_gradients(definition, inputs, torch.float64)
    found = results_and_gradients(kernel, [x.to(DEVICE) for x in inputs])
    assert_all_close(found, exact, slack * TOLERANCE[dtype])
