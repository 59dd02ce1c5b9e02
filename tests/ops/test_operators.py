"""Each operator on its own: torch's checks of it, and tensors that a kernel must never read."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from fastweight import InputError
from fastweight._ops import kernels
from support.forms import assert_all_close, using_kernels
from support.operators import COVERED, DIFFERENTIABLE, OPS, arguments_of, registered

pytestmark = pytest.mark.usefixtures("with_kernels")
each_operator = pytest.mark.parametrize("name", COVERED)


def with_each_tensor_changed(name, change):
    """Yield the arguments once for each tensor among them, unless `change` gives None for it."""
    leaves, structure = pytree.tree_flatten(arguments_of(name))
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and (changed := change(leaf)) is not None:
            yield pytree.tree_unflatten([*leaves[:index], changed, *leaves[index + 1 :]], structure)


def assert_results_close(found, expected, tolerance):
    # A gate of zero makes its own gradient infinite or NaN, in both alike.
    leaves = ([x.double().nan_to_num() for x in pytree.tree_leaves(y)] for y in (found, expected))
    assert_all_close(*leaves, tolerance)


def test_every_operator_has_arguments_here():
    assert registered() == set(COVERED)


@each_operator
def test_opcheck(name):
    arguments = arguments_of(name)
    if name in DIFFERENTIABLE:
        arguments = pytree.tree_map_only(
            torch.Tensor, lambda x: x.requires_grad_(x.is_floating_point()), arguments
        )
    torch.library.opcheck(getattr(OPS, name), arguments)


@each_operator
def test_the_fake_rule_holds_for_bfloat16_under_autocast(name):
    for dtype in (torch.float32, torch.bfloat16):
        arguments = arguments_of(name, dtype)
        with torch.autocast("cpu", torch.bfloat16):
            torch.library.opcheck(getattr(OPS, name), arguments, test_utils="test_faketensor")


def one_longer(x):
    return torch.cat([x, x[..., :1]], dim=-1) if x.ndim else x[None]


def other_type(x):
    return x.double() if x.is_floating_point() else x.float()


@each_operator
@pytest.mark.parametrize(
    "change",
    [one_longer, lambda x: x[None], other_type, lambda x: x.to("meta"), torch.Tensor.to_sparse],
    ids=["longer", "more_dimensions", "type", "meta", "sparse"],
)
def test_a_wrong_tensor_is_refused(name, change):
    # Any matrix can be orthogonalised, and these take any number of rows, or columns in the last.
    free = {"orthogonalise": 2, "matmul": 1, "recall_blend": 1} if change is one_longer else {}
    if change is one_longer and name in (
        "ttt_rule",
        "ttt_rule_forward",
        "ttt_rule_backward",
    ):
        free = {name: 1}  # Their `scales` set the size of a mini-batch.
    if name in ("mlp", "mlp_forward", "linear") and change(torch.ones(1)).ndim == 2:
        free = {name: 1}
    accepted = 0
    for arguments in with_each_tensor_changed(name, change):
        try:
            getattr(OPS, name)(*arguments)
            accepted += 1
        except (InputError, NotImplementedError):
            pass
    assert accepted == free.get(name, 0)


@each_operator
def test_one_bfloat16_tensor_is_refused_or_read_as_such(name):
    operator = getattr(OPS, name)
    rounded = with_each_tensor_changed(name, lambda x: x.bfloat16() if x.is_floating_point() else x)
    for arguments in rounded:
        try:
            found = operator(*arguments)
        except InputError:
            continue
        widened = pytree.tree_map_only(
            torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, arguments
        )
        # Results are rounded to bfloat16, 2**-8, and the head's logits before that. In the gate,
        # that can also flip a ReLU.
        assert_results_close(found, operator(*widened), 5e-2 if "gated" in name else 2e-2)


def negative_view(x):
    return torch._neg_view(-x) if x.is_floating_point() else None


def zero_tensor(x):
    return torch._efficientzerotensor(x.shape, dtype=x.dtype)


def strided(x):
    return torch.stack([x, x], dim=-1)[..., 0]


def ordinary(x):
    return torch.zeros(x.shape, dtype=x.dtype).copy_(x)


@each_operator
@pytest.mark.parametrize("change", [negative_view, zero_tensor, strided])
def test_an_unusual_tensor_counts_as_its_values(name, change):
    operator = getattr(OPS, name)
    for arguments in with_each_tensor_changed(name, change):
        expected = operator(*pytree.tree_map_only(torch.Tensor, ordinary, arguments))
        # A matrix product may sum in another order for another layout: 160 terms of 2**-24 each.
        assert_results_close(operator(*arguments), expected, 1e-5)


@pytest.mark.parametrize("size", [0, 16])
def test_a_tensor_whose_storage_was_freed_is_refused(size):
    arguments = arguments_of("delta_mixer")
    arguments[1].untyped_storage().resize_(size)
    with pytest.raises(InputError, match="storage"):
        OPS.delta_mixer(*arguments)


@pytest.mark.parametrize("change", [negative_view, zero_tensor, strided, lambda x: x.to("meta")])
def test_only_plain_memory_has_an_address(change):
    with pytest.raises(InputError):
        kernels.address(change(torch.ones(3)))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_tangent_is_never_dropped_silently(name):
    first, *rest = arguments_of(name)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        getattr(OPS, name)(forward_ad.make_dual(first, torch.ones_like(first)), *rest)


def test_sizes_and_values_that_a_kernel_cannot_take_are_refused():
    q, k, v, rate, log_forget, state = arguments_of("delta_rule")
    with pytest.raises(InputError, match="head size"):
        OPS.delta_rule(q[..., :8], k[..., :8], v[..., :8], rate, log_forget, state[..., :8, :8])
    qkv, rate, _, state, params, resets, *settings = arguments_of("axiom_rule")
    with pytest.raises(InputError, match="one token"):
        OPS.axiom_rule(qkv[:, :0], rate[:, :0], None, state, params, resets[:, :0], *settings)
    for dropout, seed in ((1.0, torch.tensor(1)), (0.5, None)):
        with pytest.raises(InputError, match="dropout"):
            OPS.add_norm(*arguments_of("add_norm")[:3], dropout, seed)


def test_an_operator_says_so_when_there_are_no_kernels():
    arguments = arguments_of("delta_rule")
    with using_kernels("off"), pytest.raises(InputError, match="compiled kernels"):
        OPS.delta_rule(*arguments)
