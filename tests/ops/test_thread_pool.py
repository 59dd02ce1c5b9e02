"""The kernels run on torch's own threads, and bring no runtime that would fight it."""

import sys
from pathlib import Path

import psutil
import pytest
import torch

from fastweight._ops import kernel_library, kernels
from support.forms import using_threads


def seconds_by_thread():
    return {each.id: each.user_time for each in psutil.Process().threads()}


@pytest.mark.parametrize(("usual", "asked"), [(2, None), (1, 2)])
def test_two_threads_that_were_there_before_share_the_work(with_kernels, usual, asked):
    with using_threads(2):
        torch.ones(1 << 20).exp()
    with using_threads(usual):
        before, work = seconds_by_thread(), (torch.zeros(1, dtype=torch.float64), torch.zeros(2))
        kernels.call("multiply_add_loop", 50_000_000, *work, threads=asked)
        spent = sorted(now - before.get(id, now) for id, now in seconds_by_thread().items())
        assert torch.get_num_threads() == usual
    assert spent[-2] > spent[-1] / 4 > 0


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the names in an ELF file")
def test_no_openmp_runtime_is_linked(each_library):
    assert b"omp.so" not in Path(kernel_library.library()._name).read_bytes()
