"""Every public layer in float32, on the kernels, against its plain form in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import hvp
from torch.func import functional_call

from fastweight import nn
from support.forms import assert_all_close
from support.networks import random_network


class Rule(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size, self.project = size, torch.nn.Linear(8, 3 * size + 2)

    def forward(self, x, state=None, resets=None):
        q, k, v, gates = self.project(x)[:, :, None].split([self.size] * 3 + [2], -1)
        rate, forget = gates.unbind(-1)
        inputs = q, F.normalize(k, dim=-1), v, rate.sigmoid(), F.logsigmoid(forget + 2)
        return nn.gated_delta_rule(*inputs, state, resets=resets)


LAYERS = {
    "TTTLayer": lambda: nn.TTTLayer(8, heads=1),
    "TTTLinear": lambda: nn.TTTLinear(8, 1, mini_batch_size=4, use_gate=True, share_qk=True),
    "TTTMLP": lambda: nn.TTTMLP(8, 1, mini_batch_size=4),
    "gated_delta_rule": lambda: Rule(32),
    "gated_delta_rule, padded": lambda: Rule(5),
}
# Second derivatives of the inner norms magnify float32's rounding to 1e-4. A fault is 0.5 or more.
TOLERANCE = 2e-3


def test_no_public_layer_is_missing():
    assert set(nn.__all__) - LAYERS.keys() == {"LayerState", "MiniBatchState", "register_mixer"}


@pytest.fixture(params=LAYERS)
def layer(request):
    torch.manual_seed(0)
    layer = LAYERS[request.param]()
    with torch.no_grad():  # An output that starts at zero would pass anything.
        for each in layer.parameters():
            each += 0.2 * torch.randn_like(each)
    return layer


def outputs(layer, weights, x):
    """In two calls with a reset, so that derivatives pass through a state too."""
    named = dict(zip(dict(layer.named_parameters()), weights, strict=True))
    resets = torch.zeros(x.shape[:2], dtype=torch.bool)
    resets[0, -2] = True
    half = x.shape[1] // 2
    first, state = functional_call(layer, named, (x[:, :half],))
    second, _ = functional_call(layer, named, (x[:, half:], state, resets[:, half:]))
    return torch.cat([first, second], 1)


def in_both_types(layer, compute):
    x = torch.randn(2, 41, 8)
    for dtype in (torch.float32, torch.float64):
        own = copy.deepcopy(layer).to(dtype)
        yield [each.double() for each in compute(own, list(own.parameters()), x.to(dtype))]


def test_a_hessian_vector_product(layer):
    def compute(layer, weights, x):
        inputs = (x, *weights)
        directions = tuple(each.detach().cos() for each in inputs)
        return hvp(lambda x, *w: outputs(layer, w, x).sin().sum(), inputs, directions)[1]

    assert_all_close(*in_both_types(layer, compute), TOLERANCE)


def test_a_step_of_maml(layer):
    def compute(layer, weights, x):
        inner = outputs(layer, weights, x).square().mean()
        grads = torch.autograd.grad(inner, weights, create_graph=True)
        adapted = [each - 0.1 * grad for each, grad in zip(weights, grads, strict=True)]
        return torch.autograd.grad(outputs(layer, adapted, x.flip(1)).square().mean(), weights)

    assert_all_close(*in_both_types(layer, compute), TOLERANCE)


def test_the_float64_reference_agrees_with_finite_differences(layer):
    inputs = (torch.randn(1, 9, 8).double().requires_grad_(), *layer.double().parameters())
    assert torch.autograd.gradgradcheck(lambda x, *w: outputs(layer, w, x), inputs, fast_mode=True)


def test_the_trainers_own_operations_refuse():
    network, ids = random_network(50, 32, 1, 0, 0), torch.randint(50, (2, 9))
    for result in (network(ids)[0].sum(), network(ids, targets=ids)[0]):
        with pytest.raises(NotImplementedError, match="no second derivatives"):
            torch.autograd.grad(result, network.embedding, create_graph=True)
