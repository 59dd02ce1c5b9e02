import itertools
import subprocess
import textwrap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastweight._model.state import flatten_state
from fastweight._ops.head import head_loss
from support.forms import assert_all_close, using_kernels
from support.networks import START, random_network
from support.warm import warm_python

# Of the largest logit. Chunks that start elsewhere sum in another order, worth about 1e-6.
REORDERED_SUMS = 5e-5

each_form = pytest.mark.parametrize("choice", ["", "off"], ids=["native", "portable"])


def text(length, seed=0, batch=2):
    return torch.randint(1, 50, (batch, length), generator=torch.Generator().manual_seed(seed))


def logits(network, tokens, state=None):
    hidden, state = network(tokens, state)
    return hidden.detach() @ network.head.detach().T, state


@each_form
@settings(max_examples=15)
@given(cuts=st.sets(st.integers(1, 59)), starts=st.sets(st.integers(0, 59), max_size=6))
def test_any_pieces_give_the_logits_of_the_whole(choice, cuts, starts):
    network, tokens = random_network(), text(60)
    tokens[0, list(starts)] = START
    with using_kernels(choice):
        whole, _ = logits(network, tokens)
        for edges in ([0, *sorted(cuts), 60], range(61)):
            state, pieces = None, []
            for start, stop in itertools.pairwise(edges):
                piece, state = logits(network, tokens[:, start:stop], state)
                pieces.append(piece)
            assert_all_close([torch.cat(pieces, dim=1)], [whole], REORDERED_SUMS)


@each_form
def test_a_later_token_changes_nothing_before_it(choice):
    network, tokens = random_network(), text(70)
    changed = torch.cat([tokens[:, :41], text(29, seed=1)], dim=1)
    with using_kernels(choice):
        before, after = logits(network, tokens)[0], logits(network, changed)[0]
    assert torch.equal(before[:, :41], after[:, :41])
    assert not torch.allclose(before[:, 41:], after[:, 41:])


@each_form
def test_another_document_in_the_window_changes_nothing(choice):
    network, document = random_network(), text(30)
    document[:, 0] = START
    with using_kernels(choice):
        first, second = (
            logits(network, torch.cat([text(21, seed), document], dim=1))[0][:, 21:]
            for seed in (1, 2)
        )
        alone, _ = logits(network, document)
    assert torch.equal(first, second)
    assert_all_close([first], [alone], REORDERED_SUMS)


def test_the_state_passed_in_is_left_alone():
    network = random_network()
    _, state = network(text(10))
    copy = {name: tensor.clone() for name, tensor in flatten_state(state).items()}
    network(text(10, seed=1), state)
    assert all(torch.equal(flatten_state(state)[name], copy[name]) for name in copy)


# The worst entry of any gradient. Over eight seeds and every choice of kernels it is off by up
# to 1.2e-5, 0.15 and 0.017. In the half formats that is 20 epsilons, with or without the kernels.
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(None, 1e-4), (torch.bfloat16, 0.2), (torch.float16, 0.03)]
)
def test_gradients_match_the_portable_model_in_float64(dtype, tolerance):
    def gradients(network):
        tokens = text(41)
        tokens[0, 17] = START
        with torch.autocast("cpu", dtype, enabled=bool(dtype) and network.head.itemsize == 4):
            hidden, state = network(tokens[:, :-1])
            loss = head_loss(hidden, network.head, tokens[:, 1:])
        assert all(tensor.dtype == network.head.dtype for tensor in flatten_state(state).values())
        return torch.autograd.grad(loss, list(network.parameters()))

    assert_all_close(gradients(random_network()), gradients(random_network().double()), tolerance)


def test_the_layer_builds_inside_a_model_that_transformers_loads(tmp_path):
    """transformers swaps some of torch's constructors meanwhile, so this takes a new process."""
    program = """
        import sys, torch, transformers
        from fastweight.nn import TTTLayer

        class Host(transformers.PreTrainedModel):
            config_class = transformers.PreTrainedConfig

            def __init__(self, config):
                super().__init__(config)
                self.mixer = TTTLayer(64)
                self.post_init()

        saved = Host(transformers.PreTrainedConfig())
        saved.save_pretrained(sys.argv[1])
        loaded = Host.from_pretrained(sys.argv[1])
        torch.testing.assert_close(loaded.state_dict(), saved.state_dict())
        with torch.device("meta"):
            assert all(each.is_meta for each in TTTLayer(64).parameters())
    """
    subprocess.run([warm_python(), "-c", textwrap.dedent(program), tmp_path], check=True)
