import functools

import pytest
import torch

from fastweight._ops.delta_mixer import cpu, portable
from fastweight._ops.delta_rule import reference
from support.accuracy import check, each_type


def mixer_inputs(length, dtype, reset_share):
    return (
        torch.randn(3, length, 4 * 64 + 4).to(dtype),
        torch.randn(4, 3 * 64),
        torch.randn(4) + 1,
        torch.rand(3, length) < reset_share,
        torch.randn(3, 3, 3 * 64),
        torch.randn(3, 2, 32, 32),
    )


@each_type
@pytest.mark.parametrize("length", [1, 2, 3, 17, 50])
@pytest.mark.parametrize("reset_share", [0, 0.3])
def test_mixer(each_library, dtype, length, reset_share):
    definition = functools.partial(portable.mix, rule=reference.delta_rule)
    check(cpu.mix, definition, mixer_inputs(length, dtype, reset_share), dtype)


def test_a_state_of_another_shape_is_refused(with_kernels):
    *inputs, state = mixer_inputs(4, torch.float32, 0)
    with pytest.raises(ValueError, match="fast weights"):
        cpu.mix(*inputs, state[:1])
