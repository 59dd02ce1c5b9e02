import functools

import pytest
import torch

from fastweight._ops.add_norm import add_norm, cpu, portable
from support.accuracy import TOLERANCE, check, each_type
from support.forms import assert_all_close


@each_type
@pytest.mark.parametrize("size", [3, 64, 70])
def test_add_norm(each_library, dtype, size):
    inputs = (torch.randn(3, 45, size), torch.randn(3, 45, size).to(dtype), torch.randn(size))
    forms = [functools.partial(form.add_norm, dropout=0.0) for form in (cpu, portable)]
    check(*forms, inputs, dtype)
    check(*[functools.partial(form, None) for form in forms], inputs[1:], dtype)


def test_dropout_is_fair_and_the_same_in_both_directions(each_library):
    branch = torch.ones(400, 250, requires_grad=True)
    total, _ = cpu.add_norm(None, branch, torch.ones(250), 0.25)
    total.sum().backward()
    assert torch.equal(branch.grad, total)
    assert torch.equal(total.unique(), torch.tensor([0, 4 / 3]))
    dropped = (total == 0).float()
    # Each bound is over six standard deviations of a mean of 100,000 draws.
    assert dropped.mean() == pytest.approx(0.25, abs=0.01)
    assert (dropped[:, 1:] * dropped[:, :-1]).mean() == pytest.approx(0.25**2, abs=0.005)
    again, _ = cpu.add_norm(None, branch, torch.ones(250), 0.25)
    assert (dropped * (again == 0)).mean() == pytest.approx(0.25**2, abs=0.005)


def test_a_stream_of_another_type_is_read_as_its_values(each_library):
    inputs = (torch.randn(5, 70).bfloat16(), torch.randn(5, 70), torch.randn(70))
    exact = portable.add_norm(*(x.double() for x in inputs), 0.0)
    assert_all_close(add_norm(*inputs, 0.0), exact, TOLERANCE[torch.float32])
