"""Running a test on each compiled library, and on none."""

import contextlib
import os
from unittest import mock

import torch

from fastweight._ops import kernel_library

INSTRUCTION_SETS = kernel_library.supported_instruction_sets()


@contextlib.contextmanager
def using_kernels(choice):
    kernel_library.library.cache_clear()
    try:
        with mock.patch.dict(os.environ, {kernel_library.CHOICE_VARIABLE: choice}):
            yield
    finally:
        kernel_library.library.cache_clear()


@contextlib.contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def results_and_gradients(function, inputs, dtype=None):
    """The outputs, then the gradient of a fixed random mix of them by each floating input."""
    inputs = [
        x.detach().to(dtype or x.dtype).requires_grad_() if x.is_floating_point() else x
        for x in inputs
    ]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    total = sum((y * torch.randn(y.shape, generator=generator).to(y.device)).sum() for y in outputs)
    leaves = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    return [y.detach().cpu().double() for y in (*outputs, *gradients)]


def assert_all_close(found, expected, tolerance):
    """Each tensor is compared on the scale of its own largest entry."""
    for index, (x, y) in enumerate(zip(found, expected, strict=True)):
        error, scale = (x - y).abs().max(), y.abs().max()
        assert error <= tolerance * scale + 1e-30, f"tensor {index}: {error} on a scale of {scale}"
