"""The quantised form of a base: its kernels, its tree of tokens, its cache, and drafts."""

import logging
import pickle

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import fastweight as api
from fastweight._inference.scoring.scorer import Scorer
from fastweight._model.building import build_network
from fastweight._model.pretrained import conversion
from fastweight._model.pretrained.architecture import PretrainedArchitecture
from fastweight._model.pretrained.quantised_base import QuantisedBase
from fastweight._model.pretrained.token_tree import TokenTree
from fastweight._ops import kernels
from support.bases import CONTEXT, make_base
from support.commands import fastweight, fastweight_json
from support.corpora import write_files
from support.forms import INSTRUCTION_SETS, using_kernels
from support.models import prose
from support.runs import CACHE_VARIABLES, assert_same_run

IDS = np.array([0, *np.random.default_rng(0).integers(1, 290, 250)])
KINDS = {
    "llama": {},
    "qwen2": {
        "hidden_size": 72,
        "head_dim": 12,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
    },
    "mistral": {"head_dim": 96, "intermediate_size": 100, "tie_word_embeddings": True},
}


def network_on(folder, may_quantise=True):
    network = build_network(PretrainedArchitecture().describe(str(folder))).eval()
    network.get_ready(may_quantise)
    return network


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), max_position_embeddings=256)


@pytest.fixture(scope="module")
def model(folder):
    return network_on(folder)._base.model


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_what_transformers_gives(kind, tmp_path):
    make_base(tmp_path, kind, max_position_embeddings=256, initializer_range=0.1, **KINDS[kind])
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    for name, each in reference.named_parameters():  # They begin as ones and zeros.
        each += 0.3 * torch.randn_like(each) * ("norm" in name or "bias" in name)
    reference.save_pretrained(tmp_path)
    expected, model = reference(torch.tensor(IDS)[None]).logits[0], network_on(tmp_path)._base.model
    for instructions in INSTRUCTION_SETS:
        with using_kernels(instructions):
            found = model.logits(TokenTree(model, 256).hidden([IDS], [len(IDS)]))
        assert (found[:, : expected.shape[1]] - expected).norm() < 0.03 * expected.norm()


def test_a_large_activation_cannot_overflow_a_sum():
    weights, out = torch.full((32, 8192), 127, dtype=torch.int8), torch.empty(1, 32)
    kernels.call("quantised_product", 1, 32, 8192, weights, torch.ones(32), torch.ones(8192), out)
    torch.testing.assert_close(out, torch.full_like(out, 127 * 8192), rtol=1e-3, atol=0)


TEXTS = st.tuples(
    st.integers(1, 230), st.lists(st.integers(1, 3), max_size=20), st.integers(0, 999)
)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@settings(max_examples=8)
@given(st.lists(st.lists(TEXTS, min_size=1, max_size=6), min_size=1, max_size=6), st.integers(1, 3))
def test_a_token_has_the_same_bits_whatever_is_read_with_it(model, instructions, calls, threads):
    tree = TokenTree(model, 256)
    with using_kernels(instructions):
        for call in calls:
            texts = [np.array([0, seed % 7, *IDS[1:cut], *more]) for cut, more, seed in call]
            model.threads = threads
            together = tree.hidden(texts, [2] * len(texts))
            model.threads = None
            alone = [TokenTree(model, 256).hidden([text], [2]) for text in texts]
            assert torch.equal(together, torch.cat(alone))


def test_the_tree_is_bounded_and_keeps_what_is_in_use(model):
    tree, rng = TokenTree(model, 256), np.random.default_rng(1)
    first = np.append(0, rng.integers(1, 290, 200))
    for text in (first, *(np.append(0, rng.integers(1, 290, 200)) for _ in range(9))):
        tree.hidden([IDS, text], [1, 1])
    assert (tree.unread(IDS), tree.unread(text), len(tree._children) <= 1024) == (0, 0, True)
    assert tree.unread(first) > 190


def test_the_tree_forgets_nothing_as_it_grows(model):
    tree = TokenTree(model, 256)
    tree.hidden([IDS[:200]], [1])
    tree.claim(model, 2000)
    others = [np.append([0, n], IDS[2:]) for n in range(7)]
    tree.hidden(others, [1] * 7)
    assert [tree.unread(text) for text in (IDS[:200], *others)] == [0] * 8
    assert torch.equal(tree.hidden([IDS], [99]), TokenTree(model, 256).hidden([IDS], [99]))


def test_a_base_is_converted_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch, caplog):
    for name in CACHE_VARIABLES:
        monkeypatch.setenv(name, str(tmp_path))
    folder = make_base(tmp_path / "base")
    with caplog.at_level(logging.INFO, "fastweight"):
        network_on(folder)
        (file,) = conversion.cache_folder().iterdir()
        whole = file.read_bytes()
        network_on(folder)
        assert caplog.text.count("Quantising") == 1
        file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        network_on(folder)
    assert file.read_bytes() == whole
    for seed in range(1, 4):
        network_on(make_base(folder, seed=seed))
    assert (len(list(file.parent.iterdir())), file.exists()) == (3, False)


def test_it_runs_where_it_cannot_be_kept(folder, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    for name in CACHE_VARIABLES:
        monkeypatch.setenv(name, str(tmp_path / "file"))
    assert isinstance(network_on(folder)._base, QuantisedBase)
    assert "could not be kept" in caplog.text


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        ("gpt2", {"head_dim": None}, "this is a gpt2"),
        ("llama", {"hidden_act": "gelu"}, "its activation"),
        ("mistral", {"sliding_window": 7}, "sliding window"),
        ("llama", {"initializer_range": 1.0, "hidden_size": 128}, "nats per token"),
    ],
)
def test_a_base_with_no_good_quantised_form_says_so(kind, fields, reason, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "fastweight"):
        network = network_on(make_base(tmp_path, kind, **fields))
    assert not isinstance(network._base, QuantisedBase)
    assert "runs in transformers" in caplog.text
    assert reason in caplog.text


def test_it_slides_as_the_exact_form_does(tmp_path):
    folder, tokens = (
        make_base(tmp_path, initializer_range=0.1),
        torch.tensor([[*IDS[:130], 0, 7]] * 2),
    )
    found, expected = (network_on(folder, x)(tokens)[0].hidden for x in (True, False))
    assert tokens.shape[1] > 2 * CONTEXT
    assert ((found - expected).norm(dim=-1) < 0.05 * expected.norm(dim=-1)).all()


SETTINGS = ("--window", 32, "--steps", 60, "--eval-every", 20)


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    text = write_files(
        tmp_path_factory.mktemp("text"), {f"{n}.txt": prose(20, n) for n in range(30)}
    )
    out = tmp_path_factory.mktemp("trained") / "run"
    fastweight_json("train", text, "--base", folder, "--out", out, *SETTINGS)
    return text, out


def test_a_paused_run_ends_with_the_same_bytes(folder, run, tmp_path):
    command = ("train", run[0], "--base", folder, "--out", tmp_path, *SETTINGS)
    assert fastweight(*command, "--stop-after", 25).status == fastweight(*command).status == 0
    assert_same_run(tmp_path, run[1])


def test_drafts_save_passes_and_change_no_text(run, monkeypatch):
    def work():
        model, prompt = api.load(run[1]), prose(6, 1)[:-20]
        texts = model.generate(prompt, temperature=0, max_tokens=60), model.suggest(prompt, "", 0)
        return texts, model._network._base.tree.passes

    texts, passes = work()
    monkeypatch.setattr(Scorer, "draft", lambda *_: [])
    plain_texts, plain_passes = work()
    assert texts == plain_texts
    assert passes < 0.7 * plain_passes


def test_a_batch_of_long_prompts_is_read_once(run):
    model, prompts = api.load(run[1]), [f"{n} {prose(60, n)}"[:600] for n in range(9)]
    model.generate(prompts, max_tokens=20, seed=0)
    prompted = sum(len(model._tokenizer.encode(each)) for each in prompts)
    assert prompted > 1024
    assert model._network._base.tree.tokens_read < 3 * prompted


def test_typing_reads_only_what_changed_though_the_editors_window_slides(run):
    model, lines = (
        api.load(run[1]),
        [f"{n} {x}\n" for n, x in enumerate(prose(160, 3).splitlines())],
    )
    tree, costs = model._network._base.tree, []
    for stop in range(100, 160):
        prefix, before = "".join(lines[stop - 100 : stop]), tree.tokens_read
        for _ in model._suggester.read_ahead(prefix):
            pass
        costs.append(tree.tokens_read - before)
    assert np.median(costs) < 48  # Two starts are kept up. A context has from 64 to 160 tokens.
    shown, before = model.suggest(prefix + "16"), tree.tokens_read
    assert (model.suggest(prefix + "16"), tree.tokens_read) == (shown, before)


def test_a_pickle_holds_none_of_what_was_read(run):
    model = api.load(run[1])
    shown = model.suggest(prose(3))
    copy = pickle.loads(pickle.dumps(model))
    assert copy._network._base.tree.unread(IDS[:1]) == 1
    assert copy.suggest(prose(3)) == shown
