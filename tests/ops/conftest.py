import os

import pytest

from fastweight._ops import kernels
from support.forms import using_kernels


@pytest.fixture
def with_kernels():
    """The instruction set that the environment asks for, or the best if it asks for none."""
    choice = os.environ.get(kernels.CHOICE_VARIABLE, "")
    with using_kernels("" if choice == "off" else choice):
        yield
