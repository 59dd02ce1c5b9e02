"""The layers under torch's compilers, tracers and transforms."""

import copy
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from fastweight._axiom.rule import Inner, axiom_rule
from fastweight._model.ttt_network import TTTNetwork, TTTShape
from fastweight._ops.head import head_loss
from fastweight._ops.linear import linear
from fastweight.nn import TTTLayer, gated_delta_rule
from support.axiom import random_network as random_axiom
from support.forms import assert_all_close, using_kernels
from support.operators import arguments_of

pytestmark = pytest.mark.usefixtures("with_kernels")

# Two float32 forms of a layer differ by the order of their sums: a few hundred times 2**-24.
REORDERED = 3e-5


class Layer(nn.Module):
    """A `TTTLayer` whose output is not zero, and whose results are a flat tuple."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = TTTLayer(64)
        nn.init.normal_(self.layer.out)

    def forward(self, x):
        out, state = self.layer(x)
        return out, *state


class Loss(nn.Module):
    def __init__(self, architecture):
        super().__init__()
        if architecture == "axiom":
            self.network = random_axiom(learned_gate=True, stabilize=True, layers=1)
        else:
            shape = TTTShape(vocab_size=50, d_model=32, layers=1, start_token=0, recall="off")
            self.network = TTTNetwork(shape, dropout=0.2)
            for parameter in self.network.parameters():
                nn.init.normal_(parameter, std=0.3)

    def forward(self, tokens):
        hidden, _ = self.network(tokens[:, :-1])
        return (head_loss(hidden, self.network.head, tokens[:, 1:]),)


def results(module, x):
    torch.manual_seed(1)
    outputs = module(x)
    total = sum(y.float().square().sum() for y in outputs)
    weights = [weight for _, weight in sorted(module.named_parameters())]
    return [*outputs, *torch.autograd.grad(total, weights)]


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def compiled():
    yield lambda module, **options: torch.compile(module, backend="aot_eager", **options)
    torch.compiler.reset()


@pytest.mark.parametrize("half", [False, True])
def test_the_layer_compiles_into_one_graph_for_every_length(compiled, half):
    layer = Layer()
    graph = compiled(layer, fullgraph=True, dynamic=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        for stance, length in (("default", 20), ("fail_on_recompile", 170)):
            x = torch.randn(3, length, 64)
            with torch.compiler.set_stance(stance):
                # Under autocast the products round to bfloat16, 2**-8, after sums in any order.
                assert_all_close(results(graph, x), results(layer, x), 1e-2 if half else REORDERED)


@pytest.mark.parametrize("architecture", ["ttt", "axiom"])
def test_a_network_compiles_with_its_loss_and_draws_the_same_dropout(compiled, architecture):
    loss, tokens = Loss(architecture), torch.randint(50, (2, 21))
    assert_all_close(
        results(compiled(loss, fullgraph=True), tokens), results(loss, tokens), REORDERED
    )


def test_the_rule_compiles_with_padded_heads(compiled):
    q, k, v, rate, log_forget, _ = arguments_of("delta_rule")
    inputs = (q[..., :7], k[..., :7], v, rate, log_forget)
    assert_same_bits(compiled(gated_delta_rule, fullgraph=True)(*inputs), gated_delta_rule(*inputs))


def test_dynamo_stays_out_of_a_kernel_whose_caller_it_skips(compiled, recwarn):
    inputs = arguments_of("delta_rule")
    skipped = torch.compiler.disable(
        lambda: torch.ops.fastweight.delta_rule(*inputs), recursive=False
    )
    graphs = []
    found = torch.compile(lambda: skipped(), backend=lambda g, _: graphs.append(g) or g)()
    assert_same_bits(found, gated_delta_rule(*inputs))
    assert not graphs


@pytest.mark.parametrize("strict", [False, True])
def test_a_layer_exported_for_inference_takes_any_size_and_still_trains(strict):
    layer, file = Layer(), io.BytesIO()
    sizes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}]
    with torch.no_grad():
        example = (torch.randn(2, 20, 64),)
        program = torch.export.export(layer, example, dynamic_shapes=sizes, strict=strict)
    assert "fastweight.delta_mixer" in str(program.graph)
    torch.export.save(program, file)
    x = torch.randn(3, 170, 64)
    assert_all_close(results(torch.export.load(file).module(), x), results(layer, x), REORDERED)


def test_a_program_that_takes_and_returns_a_state_can_be_saved():
    layer, x, file = TTTLayer(64), torch.randn(2, 9, 64), io.BytesIO()
    with torch.no_grad():
        _, state = layer(x)
        torch.export.save(torch.export.export(layer, (x, state)), file)
        file.seek(0)
        _, found = torch.export.load(file).module()(x, state)
        assert torch.equal(found.fast_weights, layer(x, state)[1].fast_weights)


def test_axioms_network_exports():
    loss, (example, tokens) = Loss("axiom"), torch.randint(50, (2, 2, 21))
    assert_same_bits(torch.export.export(loss, (example,)).module()(tokens), loss(tokens))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_both_passes(mode):
    layer = Layer()

    def both_passes(weights, x):
        out, *_ = torch.func.functional_call(layer, weights, x)
        return out, torch.autograd.grad(out.square().sum(), list(weights.values()))

    weights, (example, x) = dict(layer.named_parameters()), torch.randn(2, 2, 20, 64)
    graph = make_fx(both_passes, tracing_mode=mode)(weights, example)
    assert_same_bits(graph(weights, x), both_passes(weights, x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace():
    layer, (example, x) = Layer(), torch.randn(2, 2, 20, 64)
    assert_same_bits(results(torch.jit.trace(layer, example), x), results(layer, x))


def describe(tensors):
    return [(x.shape, x.dtype) for x in tensors]


@pytest.mark.parametrize("architecture", ["ttt", "axiom"])
def test_fake_tensors_go_through_both_passes(architecture):
    loss, tokens = Loss(architecture), torch.randint(50, (2, 21))
    expected = describe(results(loss, tokens))
    with FakeTensorMode():
        assert describe(results(Loss(architecture), torch.randint(50, (2, 21)))) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_meta_tensors_go_through_both_passes(dtype):
    for module, x in (
        (Layer(), torch.randn(2, 5, 64, dtype=dtype)),
        (Loss("ttt"), torch.randint(50, (2, 5))),
    ):
        expected = describe(results(module.to(dtype), x))
        assert describe(results(module.to("meta"), x.to("meta"))) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_axioms_rule_takes_meta_tensors(dtype):
    qkv, rate, keep, state, params, resets = (x.to("meta") for x in arguments_of("axiom_rule")[:6])
    inner = Inner(params[:7], params[7:14], params[14], params[15], 1e-5, True, False)
    found = axiom_rule(qkv.to(dtype), rate, keep, state, resets, inner)
    assert describe(found) == [((2, 5, 7), dtype), ((2, 7, 7), dtype)]


def test_a_gradient_without_storage_is_zero():
    inputs = [x.requires_grad_() for x in arguments_of("delta_rule")]
    gated_delta_rule(*inputs)[0].sgn().sum().backward()
    assert not any(x.grad.any() for x in inputs)


def test_a_negative_view_is_read_as_its_values():
    q, *rest = arguments_of("delta_rule")
    assert_same_bits(gated_delta_rule(torch._neg_view(q), *rest), gated_delta_rule(-q, *rest))


@pytest.mark.parametrize("choice", ["", "off"], ids=["native", "portable"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_gate_bias_of_another_type_is_read_as_its_values(choice, dtype):
    mixed, x = Layer(), torch.randn(2, 20, 64)
    uniform = copy.deepcopy(mixed)
    # The initial values are whole numbers, which every type holds exactly.
    mixed.layer.gate_bias.data = mixed.layer.gate_bias.data.to(dtype)
    with using_kernels(choice):
        assert_same_bits(mixed(x), uniform(x))


def test_torch_func_and_forward_mode_get_the_portable_form():
    layer, (x, tangent) = Layer(), torch.randn(2, 3, 20, 64)

    def loss(x):
        return layer(x)[0].square().sum()

    (expected,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    each_row = torch.func.vmap(torch.func.grad(lambda row: loss(row[None])))(x)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, tangent))).tangent
    assert_all_close([each_row], [expected], REORDERED)
    assert (slope - (expected * tangent).sum()).abs() < REORDERED * (expected * tangent).abs().sum()


def test_a_large_linear_layer_has_second_derivatives():
    inputs = [x.requires_grad_() for x in (torch.randn(400, 64), torch.randn(300, 64))]

    def second(function):
        grads = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in grads), inputs)

    assert_all_close(second(linear), second(F.linear), REORDERED)


def test_the_operators_do_not_import_dynamo():
    script = (
        "import sys, torch, fastweight.nn\n"
        "layer, x = fastweight.nn.TTTLayer(64), torch.randn(2, 200, 64)\n"
        "layer(x)[0].sum().backward()\n"
        "layer(x)[0].sgn().sum().backward()\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
