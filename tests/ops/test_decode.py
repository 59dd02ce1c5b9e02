"""What the decoding kernel must never read. tests/model compares its results with `forward`."""

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from fastweight import InputError
from fastweight._ops.decode import TokenStep
from support.networks import random_network

pytestmark = pytest.mark.usefixtures("with_kernels")
TOKENS = [4, 0, 10]


@pytest.fixture
def arguments():
    network = random_network(11, 12, mixer="delta,ttt-linear")
    with torch.no_grad():
        _, state = network(torch.tensor([TOKENS]).T)
    return [network.embedding, network.norm, network._native_layers(), state]


def with_each_tensor_changed(arguments, change):
    leaves, structure = pytree.tree_flatten(arguments)
    for index, leaf in enumerate(leaves):
        changed = [*leaves[:index], change(leaf.detach()), *leaves[index + 1 :]]
        yield pytree.tree_unflatten(changed, structure)


def one_longer(x):
    return torch.cat([x, x[..., :1]], dim=-1) if x.ndim else x[None]


@pytest.mark.parametrize(
    "change",
    [one_longer, lambda x: x[None], torch.Tensor.int, lambda x: x.to("meta")],
    ids=["longer", "more_dimensions", "type", "meta"],
)
def test_a_wrong_tensor_is_refused(arguments, change):
    accepted = 0
    for changed in with_each_tensor_changed(arguments, change):
        try:
            TokenStep(*changed)
            accepted += 1
        except InputError:
            pass
    assert accepted == (change is one_longer)  # The `scales` set the size of a mini-batch.


def test_wrong_states_and_tokens_are_refused(arguments):
    *weights, (first, second) = arguments
    with pytest.raises(InputError, match="Each layer"):
        TokenStep(*weights, [first, second[:2]])
    with pytest.raises(InputError, match="fast weights"):
        TokenStep(*weights, [first, [second[0][:1], *second[1:]]])
    with pytest.raises(IndexError):
        TokenStep(*arguments)([4, 0, 11])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.double() if x.is_floating_point() else x,
        lambda x: torch.stack([x, x], -1)[..., 0],
        lambda x: torch._neg_view(-x),
    ],
    ids=["wider", "strided", "negative_view"],
)
def test_any_form_of_the_same_values_gives_the_same_logits(arguments, change):
    def decode(arguments):
        step = TokenStep(*arguments)
        return [step(TOKENS).copy() for _ in range(3)]

    expected = decode(arguments)
    for changed in with_each_tensor_changed(arguments, change):
        np.testing.assert_array_equal(decode(changed), expected)
