"""What a network and its architecture say about themselves."""

import numpy as np
import pytest
import torch

import fastweight
import support.mixers  # noqa: F401 (it registers them)
from fastweight._axiom.architecture import AxiomShape
from fastweight._model.architectures import architecture_of
from fastweight._model.building import build_network
from fastweight._model.network import Network, Role
from fastweight._model.shape import TTTShape
from fastweight._model.state import flatten_state
from support.models import prose, stored, tokenizer
from support.networks import random_network
from support.tolerances import SUM_ROUNDING

SIZES = {"vocab_size": 50, "d_model": 64, "layers": 4, "start_token": 0}
SHAPES = [
    TTTShape(recall="off", **SIZES),
    TTTShape(
        recall="off",
        **SIZES | {"mixer": "delta,delta,attention", "heads": 3, "attention_window": 8},
    ),
    TTTShape(recall="off", **SIZES | {"mixer": "ttt-linear,ttt-mlp", "heads": 4}),
    TTTShape(recall="off", **SIZES | {"mixer": "mixed,hoarder"}),
    AxiomShape(**SIZES | {"learned_gate": True}),
]
each_shape = pytest.mark.parametrize(
    "shape", SHAPES, ids=["delta", "hybrid", "mini-batch", "users", "axiom"]
)


@each_shape
def test_the_counts_are_those_of_the_built_network(shape):
    architecture, network = architecture_of(shape), build_network(shape)
    assert architecture.count_parameters(shape) == sum(x.numel() for x in network.parameters())
    matrices = sum(x.numel() for x in network.parameters_in(Role.MATRIX, Role.FROZEN).values())
    # The estimate leaves out the gates of `delta`, and the rounding of attention's head size.
    assert architecture.work(shape).matrix_weights == pytest.approx(matrices, rel=0.03)


@each_shape
def test_a_network_builds_on_the_meta_device(shape):
    with torch.device("meta"):
        empty = build_network(shape).stored_tensors()
    assert all(each.is_meta for each in empty.values())
    real = build_network(shape).stored_tensors()
    assert {n: x.shape for n, x in empty.items()} == {n: x.shape for n, x in real.items()}


@each_shape
def test_the_loss_passes_through_the_forward_of_the_network_and_of_each_block(shape):
    network, called = build_network(shape).eval(), []
    for module in (*network.blocks, network):
        module.register_forward_hook(lambda module, inputs, outputs: called.append(module))
    tokens = torch.randint(50, (2, 9))
    loss, _ = network(tokens[:, :-1], targets=tokens[:, 1:])
    assert called == [*network.blocks, network]
    logits = network.logits(network(tokens[:, :-1])[0])
    plain = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="sum")
    torch.testing.assert_close(loss, plain)


def test_roles_and_stored_tensors_of_a_users_mixer():
    network = random_network(layers=1, mixer="mixed")

    def own(names):
        return {name.partition("mixer.")[2] for name in names if ".mixer." in name}

    assert own(network.parameters_in(Role.MATRIX)) == {"project.weight"}
    assert own(network.parameters_in(Role.FROZEN)) == {"reservoir"}
    vectors = own(network.parameters_in(Role.VECTOR))
    assert vectors == {"project.bias", "keep", "unused.weight"}
    assert own(network.stored_tensors()) == {"project.weight", *vectors, "centre", "signs"}


def test_a_state_comes_back_from_its_tensors_with_its_own_types():
    network = random_network(layers=5, mixer="delta,mixed,stateless,average,hoarder")
    _, state = network(torch.randint(50, (1, 7)))
    tensors = flatten_state(state)
    names = ["0.history", "0.fast_weights", "1.average", "1.calls", "3", "4.0", "4.1"]
    assert list(tensors) == names
    restored = network.restore_state(tensors)
    assert list(map(type, restored)) == list(map(type, state))
    assert all(each is tensors[name] for name, each in flatten_state(restored).items())


def test_states_of_unequal_size_decode_side_by_side():
    network, tokens = random_network(mixer="hoarder"), torch.randint(1, 50, (2, 9))
    with torch.no_grad():
        decode = network.decoder([network(tokens[:1, :3])[1], network(tokens[1:, :8])[1]])
        expected = network.logits(network(tokens)[0])[[0, 1], [3, 8]]
    torch.testing.assert_close(torch.tensor(decode(tokens[[0, 1], [3, 8]].tolist())), expected)


class Bigrams(Network):
    """Has no hidden vectors and no head: its features are the tokens themselves."""

    def __init__(self):
        super().__init__()
        size, start = tokenizer().vocab_size, tokenizer().start_token
        self.shape = TTTShape(recall="off", **SIZES | {"vocab_size": size, "start_token": start})
        ids, counts = torch.tensor(tokenizer().encode(prose(200))), torch.full((size, size), 0.01)
        counts.index_put_((ids[:-1], ids[1:]), torch.ones(()), accumulate=True)
        self.table = torch.nn.Parameter(counts.log())

    def features(self, tokens, state, resets):
        return tokens, None

    def logits(self, features):
        return (0.9 * self.table[features].softmax(-1) + 0.1 / len(self.table)).log()

    def trained_roles(self):
        return {}


def test_a_network_whose_output_is_not_a_linear_head_is_scored_and_continued_rightly():
    network, text = Bigrams(), prose(40, seed=3).rstrip()
    model, words = fastweight.Model(stored(network)), tokenizer()
    table = 0.9 * network.table.detach().softmax(1).numpy() + 0.1 / words.vocab_size
    ids = [words.start_token, *words.encode(text)]
    nats = -np.log(table[ids[:-1], ids[1:]]).sum()
    assert model.evaluate(text=text).nats == pytest.approx(nats, rel=SUM_ROUNDING)
    assert sum(line.bits for line in model.score(text=text)) == pytest.approx(
        nats / np.log(2), SUM_ROUNDING
    )
    assert (
        model.evaluate(text="a tide\n" * 90, adapt=0.1).nats
        < model.evaluate(text="a tide\n" * 90).nats
    )

    made = words.encode("a ferry")[-1:]
    for _ in range(4):
        made.append(int(table[made[-1]].argmax()))
    expected = b"".join(map(words.token_bytes, made[1:])).decode()
    assert model.generate("a ferry", temperature=0, max_tokens=4) == expected
    assert model.generate("a ferry cross", temperature=0, max_tokens=1) == "ed"
