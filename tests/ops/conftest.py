import os

import pytest
import torch

from fastweight._ops import kernel_library
from support.forms import INSTRUCTION_SETS, using_kernels


@pytest.fixture
def with_kernels():
    """The instruction set that the environment asks for, or the best if it asks for none."""
    choice = os.environ.get(kernel_library.CHOICE_VARIABLE, "")
    with using_kernels("" if choice == "off" else choice):
        yield


@pytest.fixture(params=INSTRUCTION_SETS)
def each_library(request):
    torch.manual_seed(0)
    with using_kernels(request.param):
        yield
