import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastweight._ops import kernels
from fastweight._ops.linear import linear
from support.accuracy import assert_all_close, check
from support.forms import INSTRUCTION_SETS, using_kernels, using_threads


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 300), (300, 64), (3, 2)])
def test_linear(inputs, outputs):
    problem = (torch.randn(2, 200, inputs), torch.randn(outputs, inputs))
    check(linear, F.linear, problem, torch.float32)
    with pytest.raises(RuntimeError, match="shapes"):
        linear(problem[0], torch.randn(outputs, inputs + 1))


def test_a_large_linear_has_second_derivatives_and_may_be_changed_in_place():
    def penalty_gradients(function, x, weight):
        grads = torch.autograd.grad(
            function(x, weight).tanh_().sum(), (x, weight), create_graph=True
        )
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), (x, weight))

    torch.manual_seed(0)
    problem = [x.requires_grad_() for x in (torch.randn(2, 200, 64), torch.randn(300, 64) / 8)]
    expected = penalty_gradients(F.linear, *(x.double() for x in problem))
    # Three float32 products in a row, each of up to 400 terms of 2**-24.
    assert_all_close(penalty_gradients(linear, *problem), expected, 1e-4)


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
    # Sums below 128 are rounded by up to 2**-18, and 600 such errors of random sign make 1e-4.
    torch.testing.assert_close(products[0].double(), a.double() @ b.double(), atol=3e-4, rtol=0)
