"""`TTTLinear` and `TTTMLP` as a user's program meets them."""

import io
import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from fastweight.nn import TTTMLP, MiniBatchState, TTTLinear, register_mixer
from fastweight.testing import check_mixer
from support.forms import INSTRUCTION_SETS, assert_all_close, using_kernels

GOLDEN = Path(__file__).parents[1] / "fixtures" / "ttt-paper"
# Of a tensor's largest entry. Errors against the authors' float32 results reach 1e-6.
TOLERANCE = 1e-5
each_layer = pytest.mark.parametrize("kind", [TTTLinear, TTTMLP])


def golden(name, **options):
    with safe_open(GOLDEN / f"{name}.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        settings = json.loads(file.metadata()["settings"])
    layer = (TTTLinear if "linear" in name else TTTMLP)(**settings, **options)
    weights = {key: x for key, x in tensors.items() if key.startswith("weight.")}
    layer.load_state_dict({key.removeprefix("weight."): x for key, x in weights.items()})
    return layer, {key: x for key, x in tensors.items() if key not in weights}


@pytest.mark.parametrize("name", ["linear", "linear-gated", "mlp", "mlp-gated"])
@pytest.mark.parametrize("form", ["reference", "portable", *INSTRUCTION_SETS])
@pytest.mark.parametrize("cuts", [[], [1, 2, 7, 16, 33]], ids=["whole", "pieces"])
def test_outputs_and_gradients_are_those_of_the_authors_code(name, form, cuts):
    is_native = form in INSTRUCTION_SETS
    layer, expected = golden(name, backend="native" if is_native else form)
    x, above = expected.pop("input").requires_grad_(), expected.pop("grad_output")
    outputs, state = [], None
    with using_kernels(form if is_native else ""):
        for piece in x.tensor_split(cuts, dim=1):
            y, state = layer(piece, state)
            outputs.append(y)
        (y := torch.cat(outputs, dim=1)).backward(above)
    found = {f"grad.{key}": each.grad for key, each in layer.named_parameters()}
    found |= {"output": y, "grad_input": x.grad}
    assert found.keys() == expected.keys()
    assert_all_close([found[key] for key in expected], expected.values(), TOLERANCE)


@each_layer
def test_the_plain_layers_conform_as_mixers(kind):
    register_mixer(f"plain-{kind.__name__}", kind)
    check_mixer(f"plain-{kind.__name__}", d_model=24, heads=2)


@pytest.mark.parametrize("backend", ["auto", "portable", "reference"])
@pytest.mark.parametrize("how", ["autocast", torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_the_state_keeps_its_precision_whatever_the_layers(backend, how):
    layer, tensors = golden("mlp-gated", backend=backend)
    dtype = torch.float32 if how == "autocast" else how
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        first, state = layer.to(dtype)(tensors["input"][:, :20].to(dtype))
        second, state = layer(tensors["input"][:, 20:].to(dtype), state)
    second.sum().backward()
    assert first.dtype == (torch.bfloat16 if how == "autocast" else how)
    wide = torch.promote_types(dtype, torch.float32)
    assert [each.dtype for each in state] == [wide, wide, torch.int64, wide]
    # Several values on the way are rounded by 2**-8.
    assert_all_close([torch.cat([first, second], dim=1)], [tensors["output"]], 3e-2)


@each_layer
def test_a_state_can_be_saved_and_is_left_as_it_was(kind):
    layer, x, file = kind(16, 2, share_qk=True), torch.randn(2, 21, 16), io.BytesIO()
    with torch.no_grad():
        torch.save(state := layer(x)[1], file)
        layer(x, state)
    file.seek(0)
    loaded = torch.load(file)
    assert isinstance(loaded, MiniBatchState)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    assert state.position.tolist() == [5, 5]


@pytest.mark.parametrize("backend", ["native", "portable"])
def test_it_compiles(backend):
    layer, tensors = golden("linear-gated", backend=backend)
    x = tensors["input"].requires_grad_()
    y, _ = torch.compile(layer, backend="aot_eager", fullgraph=backend == "native")(x)
    torch.compiler.reset()
    y.backward(tensors["grad_output"])
    assert_all_close([y, x.grad], [tensors["output"], tensors["grad_input"]], TOLERANCE)


def test_it_exports_for_any_batch_and_length():
    layer, tensors = golden("mlp-gated")
    sizes, file = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}], io.BytesIO()
    with torch.no_grad():
        program = torch.export.export(layer, (torch.randn(3, 200, 32),), dynamic_shapes=sizes)
    torch.export.save(program, file)
    y, _ = torch.export.load(file).module()(tensors["input"])
    assert_all_close([y], [tensors["output"]], TOLERANCE)


def test_torch_func_gets_the_portable_form():
    layer, _ = golden("linear-gated")
    x = torch.randn(2, 90, 32, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x)[0].square().sum(), x)
    found = torch.func.vmap(torch.func.grad(lambda row: layer(row[None])[0].square().sum()))(x)
    assert_all_close([found], [expected], TOLERANCE)


def test_other_weights_can_be_passed_in():
    layer, tensors = golden("mlp-gated")
    weights = {name: each.detach() for name, each in layer.named_parameters()}
    other = TTTMLP(32, 2, use_gate=True, share_qk=True)
    y, _ = torch.func.functional_call(other, weights, tensors["input"])
    assert_all_close([y], [tensors["output"]], TOLERANCE)


@pytest.mark.parametrize("name", ["linear", "mlp-gated"])
def test_second_derivatives_are_the_same_in_every_form(name):
    x = torch.randn(1, 70, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def second(backend):
        layer, _ = golden(name, backend=backend)
        first, state = layer(x[:, :3])
        loss = first.square().sum() + layer(x[:, 3:], state)[0].square().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    expected = second("reference")
    for backend in ("native", "portable"):
        assert_all_close(second(backend), expected, 10 * TOLERANCE)  # Twice as many roundings.


@pytest.mark.parametrize("backend", ["native", "portable"])
def test_an_empty_batch_gives_an_empty_output(backend):
    y, _ = TTTMLP(16, 2, share_qk=True, backend=backend)(torch.zeros(0, 5, 16))
    y.sum().backward()
    assert y.shape == (0, 5, 16)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"heads": 3}, "multiple of 6"),
        ({"heads": 16}, "even size"),
        ({"heads": 0}, "heads must be"),
        ({"mini_batch_size": 2.5}, "mini_batch_size must be"),
        ({"base_lr": float("nan")}, "base_lr must be"),
        ({"backend": "fast"}, "Unknown backend"),
    ],
)
def test_bad_settings_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        TTTLinear(**{"d_model": 16, "heads": 2} | arguments)


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_bad_calls_are_named(backend):
    layer, x = TTTLinear(16, 2, backend=backend), torch.randn(2, 5, 16)
    for arguments, cause in (
        ((x[0],), "x must be"),
        ((x[:, :0],), "at least one token"),
        ((x, None, torch.zeros(2, 5)), "resets must be"),
        ((x, layer(x[:1])[1]), "another layer or batch"),
        ((x, [each.double() for each in layer(x)[1]]), "int64 position"),
        ((x, TTTMLP(16, 2)(x)[1]), "another layer or batch"),
    ):
        with pytest.raises(ValueError, match=cause):
            layer(*arguments)
