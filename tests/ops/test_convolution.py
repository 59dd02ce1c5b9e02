import pytest
import torch
import torch.nn.functional as F

from fastweight._ops.convolution import cpu, portable
from support.accuracy import check
from support.forms import assert_all_close


def convolution_inputs(length, channels, reset_share):
    x, taps, bias = (
        torch.randn(3, length, channels),
        torch.randn(4, channels),
        torch.randn(channels),
    )
    return x, taps, bias, torch.rand(3, length) < reset_share, torch.randn(3, 3, channels)


def test_the_definition_is_torchs():
    x, taps, bias, _, history = inputs = convolution_inputs(9, 6, 0)
    expected = F.conv1d(torch.cat([history, x], dim=1).mT, taps.T[:, None], bias, groups=6).mT
    # Four products and their sum, rounded by 2**-24.
    assert_all_close([portable.convolve(*inputs)[0]], [expected], 1e-6)


@pytest.mark.parametrize(("length", "channels"), [(1, 32), (2, 5), (3, 18), (40, 50)])
@pytest.mark.parametrize("reset_share", [0, 0.4])
def test_the_kernels_match_it(each_library, length, channels, reset_share):
    inputs = convolution_inputs(length, channels, reset_share)
    check(cpu.convolve, portable.convolve, inputs, torch.float32)
