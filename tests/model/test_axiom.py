import json
import math

import pytest
import torch
import torch.nn.functional as F

from fastweight._axiom.files import read_axiom
from fastweight._axiom.network import AxiomNetwork
from fastweight._axiom.shape import AxiomShape
from fastweight._errors import InputError
from fastweight._model.network import Role
from support.axiom import FAST_FORMS, GOLDEN, each_mode, mean_loss, random_network, use_form
from support.tolerances import TOKEN_ROUNDING

EXPECTED = json.loads((GOLDEN / "expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("form", ["reference", *FAST_FORMS])
@pytest.mark.parametrize("case", EXPECTED["cases"], ids=lambda case: case["name"])
@torch.no_grad()
def test_the_engines_outputs_are_reproduced(case, form):
    network, _, _ = read_axiom(GOLDEN / case["checkpoint"])
    for prompt in case["prompts"]:
        tokens, scored = torch.tensor(prompt["token_ids"]), prompt["tokens_scored"]
        with use_form(form) as network.backend:
            (hidden,), state = network(tokens[None])
        loss = F.cross_entropy(hidden[: scored - 1] @ network.head.T, tokens[1:scored])
        actual = {
            "cross_entropy": loss,
            "cross_entropy_f32": loss,
            "unit_last_hidden": F.normalize(hidden[scored - 1], dim=0),
            "fast_weights": torch.cat(
                [state[name] for name in sorted(state) if name != "position"]
            ),
        }
        for name in actual.keys() & prompt.keys():
            limit = EXPECTED["tolerance"][name]
            torch.testing.assert_close(actual[name], torch.tensor(prompt[name]), rtol=0, atol=limit)


def test_text_in_pieces_equals_text_whole():
    network = random_network(start_token=2, learned_gate=True)
    tokens = torch.randint(3, 320, (2, 530))
    tokens[0, [7, 300]] = 2
    whole, last = network(tokens)
    state, pieces = None, []
    for piece in tokens.split([1, 6, 0, 508, 15], dim=1):
        hidden, state = network(piece, state)
        pieces.append(hidden)
    found = torch.cat(pieces, 1), state
    torch.testing.assert_close(found, (whole, last), rtol=0, atol=TOKEN_ROUNDING)
    assert last["position"].tolist() == [230, 530]


def test_a_start_token_forgets_everything_unless_resets_say_otherwise():
    network = random_network(start_token=2)
    tokens = torch.tensor([[5, 6, 7, 2, 8, 9]])
    alone, _ = network(tokens[:, 3:])
    torch.testing.assert_close(network(tokens)[0][:, 3:], alone)
    carried, _ = network(tokens, resets=torch.zeros(1, 6, dtype=torch.bool))
    assert not torch.allclose(carried[:, 3:], alone, atol=1e-3)


def test_the_given_state_is_not_modified():
    network, tokens = random_network(), torch.tensor([[5, 6, 7]])
    _, state = network(tokens)
    before = {name: tensor.clone() for name, tensor in state.items()}
    network(tokens, state)
    torch.testing.assert_close(state, before, rtol=0, atol=0)


@each_mode
@pytest.mark.parametrize("gradient", ["token", "window"])
def test_every_parameter_gets_the_references_gradient(stabilize, gate, gradient):
    network = random_network(stabilize=stabilize, learned_gate=gate, gradient=gradient)
    gradients = []
    for network.backend in (None, "reference"):
        loss = mean_loss(network, range(20))
        gradients.append(torch.autograd.grad(loss, list(network.parameters())))
    assert all(each.any() for each in gradients[0])
    # Both are float32, and each token's rounding passes through the updates of all later ones.
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", [None, "portable"])
def test_autocast_keeps_the_state_in_float32(dtype, backend):
    network = random_network(stabilize=True, learned_gate=True)
    network.backend = backend
    tokens = torch.arange(20)[None]
    with torch.autocast("cpu", dtype):
        hidden, state = network(tokens)
    hidden.square().sum().backward()
    assert state["fast_weights.1"].dtype == torch.float32
    assert network.embeddings.weight.grad.isfinite().all()
    torch.testing.assert_close(hidden, network(tokens)[0], rtol=0, atol=0.03)


def test_a_fresh_network_starts_as_the_original_does():
    torch.manual_seed(0)
    network = AxiomNetwork(AxiomShape(vocab_size=300, d_model=128, layers=1, start_token=-1))
    weights = network.state_dict()
    assert weights.pop("embeddings.weight").std() == pytest.approx(1, rel=0.05)
    for name in (*network.parameters_in(Role.MATRIX), "lm_head.weight"):
        assert weights.pop(name).std() == pytest.approx(math.sqrt(2 / 128), rel=0.05)
    assert (weights.pop("native_block_0.layer_norm.weight") == 1).all()
    assert not any(tensor.any() for tensor in weights.values())
    assert mean_loss(network, range(9)).item() == pytest.approx(math.log(300))


@pytest.mark.parametrize(
    "setting", [{"gradient": "full"}, {"layers": 0}, {"inner_lr": math.nan}, {"norm_eps": -1.0}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        random_network(**setting)
