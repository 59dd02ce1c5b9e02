import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastweight._ops import head, kernels
from fastweight._ops.add_norm import cpu as cpu_norm
from fastweight._ops.add_norm import portable as portable_norm
from fastweight._ops.delta_mixer import cpu as cpu_mixer
from fastweight._ops.delta_mixer import portable
from fastweight._ops.delta_rule import reference
from fastweight._ops.linear import linear
from fastweight._ops.mlp import cpu as cpu_mlp
from fastweight._ops.mlp import portable as portable_mlp
from support.forms import (
    INSTRUCTION_SETS,
    assert_all_close,
    results_and_gradients,
    using_kernels,
    using_threads,
)

TOLERANCE = {torch.float32: 3e-5, torch.bfloat16: 2e-2}
each_type = pytest.mark.parametrize("dtype", TOLERANCE)


@pytest.fixture(params=INSTRUCTION_SETS)
def each_library(request):
    torch.manual_seed(0)
    with using_kernels(request.param):
        yield


def check(function, definition, inputs, dtype):
    exact = results_and_gradients(definition, inputs, torch.float64)
    assert_all_close(results_and_gradients(function, inputs), exact, TOLERANCE[dtype])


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
    check(cpu_mixer.mix, definition, mixer_inputs(length, dtype, reset_share), dtype)


def test_the_convolution_is_torchs():
    x, taps, history = torch.randn(2, 9, 6), torch.randn(4, 6), torch.randn(2, 3, 6)
    out, _ = portable._convolve(x, taps, torch.zeros(2, 9, dtype=torch.bool), history)
    expected = F.conv1d(torch.cat([history, x], dim=1).mT, taps.T[:, None], groups=6).mT
    torch.testing.assert_close(out, expected)


def test_a_state_of_another_shape_is_refused():
    *inputs, state = mixer_inputs(4, torch.float32, 0)
    with pytest.raises(ValueError, match="fast weights"):
        cpu_mixer.mix(*inputs, state[:1])


@each_type
@pytest.mark.parametrize("size", [3, 64, 70])
def test_add_norm(each_library, dtype, size):
    inputs = (torch.randn(3, 45, size), torch.randn(3, 45, size).to(dtype), torch.randn(size))
    forms = [functools.partial(form.add_norm, dropout=0.0) for form in (cpu_norm, portable_norm)]
    check(*forms, inputs, dtype)
    check(*[functools.partial(form, None) for form in forms], inputs[1:], dtype)


def test_dropout_is_fair_and_the_same_in_both_directions(each_library):
    branch = torch.ones(400, 250, requires_grad=True)
    total, _ = cpu_norm.add_norm(None, branch, torch.ones(250), 0.25)
    total.sum().backward()
    assert torch.equal(branch.grad, total)
    assert total.unique().tolist() == pytest.approx([0, 4 / 3])
    dropped = (total == 0).float()
    assert dropped.mean() == pytest.approx(0.25, abs=0.01)
    assert (dropped[:, 1:] * dropped[:, :-1]).mean() == pytest.approx(0.25**2, abs=0.005)
    again, _ = cpu_norm.add_norm(None, branch, torch.ones(250), 0.25)
    assert (dropped * (again == 0)).mean() == pytest.approx(0.25**2, abs=0.005)


@each_type
@pytest.mark.parametrize(("rows", "size"), [(5, 7), (300, 96)])
def test_mlp(each_library, dtype, rows, size):
    shapes = ((2, rows, size), (3 * size, size), (size, 3 * size))
    check(cpu_mlp.mlp, portable_mlp.mlp, [torch.randn(shape).to(dtype) for shape in shapes], dtype)


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 300), (300, 64), (3, 2)])
def test_linear(inputs, outputs):
    problem = (torch.randn(2, 200, inputs), torch.randn(outputs, inputs))
    check(linear, F.linear, problem, torch.float32)
    with pytest.raises(RuntimeError, match="shapes"):
        linear(problem[0], torch.randn(outputs, inputs + 1))


@given(st.tuples(*[st.integers(1, 600)] * 3), st.booleans(), st.sampled_from(INSTRUCTION_SETS))
def test_the_native_product_is_right_and_the_same_on_any_threads(sizes, is_transposed, choice):
    rows, inner, columns = sizes
    torch.manual_seed(0)
    a, b = torch.randn(rows, inner), torch.randn(inner, columns)
    stored = b.T.contiguous() if is_transposed else b
    products = torch.full((2, rows, columns), torch.nan)
    for threads, out in zip((1, 3), products, strict=True):
        with using_kernels(choice), using_threads(threads):
            kernels.call("matmul", *sizes, is_transposed, a, stored, out)
    assert torch.equal(*products)
    torch.testing.assert_close(products[0].double(), a.double() @ b.double(), atol=3e-4, rtol=0)


@each_type
@pytest.mark.parametrize("choice", ["off", *INSTRUCTION_SETS])
@pytest.mark.parametrize("vocab_size", [3, 9001])
def test_head_loss(dtype, choice, vocab_size):
    torch.manual_seed(0)
    targets = torch.randint(vocab_size, (2, 300))
    targets[0, ::7] = head.IGNORED
    inputs = (torch.randn(2, 300, 16).to(dtype), 0.3 * torch.randn(vocab_size, 16), targets)

    def plain(hidden, weight, targets, reduction="sum"):
        return F.cross_entropy((hidden @ weight.T).mT, targets, reduction=reduction)

    with using_kernels(choice):
        check(head.head_loss, plain, inputs, dtype)
        expected = plain(inputs[0].float(), *inputs[1:], reduction="none")
        assert_all_close([head.token_losses(*inputs)], [expected], TOLERANCE[dtype])


@each_type
def test_a_nan_reaches_the_loss(each_library, dtype):
    x = torch.randn(4, 20).to(dtype)
    x[1, 3] = torch.nan
    hidden = cpu_mlp.mlp(x, torch.randn(40, 20), torch.randn(20, 40))
    losses = head.token_losses(hidden, torch.randn(33, 20), torch.zeros(4, dtype=torch.long))
    assert losses.isnan().tolist() == [False, True, False, False]
