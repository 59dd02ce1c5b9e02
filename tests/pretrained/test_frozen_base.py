"""The base and the gate on it, against transformers and plain PyTorch."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from fastweight._errors import InputError
from fastweight._model.architectures import architecture_of
from fastweight._model.building import build_network
from fastweight._model.pretrained.architecture import PretrainedArchitecture
from fastweight._model.pretrained.base_files import find_base, find_unchanged_base
from fastweight._model.pretrained.base_loading import load_causal_model
from fastweight._recall.gate import portable
from fastweight._recall.gate.frozen_head import FrozenGate
from fastweight._recall.gate.portable import new_gate_weights
from fastweight._recall.spec import DEFAULT_SPEC
from support.bases import CONTEXT, make_base
from support.forms import INSTRUCTION_SETS, using_kernels
from support.recall import some_evidence

KINDS = {
    "llama": {},
    "gpt2": {"head_dim": None},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": {"head_dim": 8},
}


def network_on(folder):
    network = build_network(PretrainedArchitecture().describe(str(folder))).eval()
    network.get_ready(may_quantise=False)
    return network


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), bos_token_id=5)


@pytest.fixture(scope="module")
def network(folder):
    return network_on(folder)


@torch.no_grad()
def defined_logits(folder, ids, opener):
    """Each token's, from a pass of its own over what the manual says that it sees."""
    model, seen, rows = transformers.AutoModelForCausalLM.from_pretrained(folder), [], []
    for id in [opener, *ids[1:]]:
        if len(seen) == CONTEXT:
            seen = [opener, *seen[-(CONTEXT // 4) :]]
        seen.append(id)
        rows.append(model.eval()(torch.tensor([seen])).logits[0, -1, :-4])
    return torch.stack(rows)


def own_logits(network, ids, state=None):
    tokens = torch.tensor([ids])
    features, state = network(tokens, state)
    return network._base.logits(features.hidden[0]), state


IDS = [0, *np.random.default_rng(0).integers(1, 290, 130).tolist()]


@pytest.fixture(scope="module")
def expected(folder):
    return defined_logits(folder, IDS, opener=5)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_base_reads_past_its_context(kind, tmp_path):
    network = network_on(make_base(tmp_path, kind, **KINDS[kind]))
    found = own_logits(network, IDS[:60])[0]
    torch.testing.assert_close(found, defined_logits(tmp_path, IDS[:60], 0), atol=1e-4, rtol=1e-4)


@settings(max_examples=30)
@given(st.dictionaries(st.integers(1, len(IDS) - 1), st.booleans(), max_size=6))
def test_it_does_not_matter_how_the_text_arrives_or_what_is_skipped(network, expected, cuts):
    start, state = 0, None
    for stop, is_skipped in [*sorted(cuts.items()), (len(IDS), False)]:
        if is_skipped:
            tokens = torch.tensor([IDS[start:stop]])
            state = network.absorb(tokens, state, tokens == 0, None)
        else:
            found, state = own_logits(network, IDS[start:stop], state)
            torch.testing.assert_close(found, expected[start:stop], atol=1e-4, rtol=1e-4)
        start = stop


def test_documents_in_one_row_do_not_see_each_other(network, expected):
    found = own_logits(network, [*IDS[:20], *IDS[:9], 0, *IDS[:3]])[0]
    rows = torch.cat([expected[:20], expected[:9], expected[:1], expected[:3]])
    torch.testing.assert_close(found, rows, atol=1e-4, rtol=1e-4)


def test_a_long_prompt_costs_one_context_and_a_keystroke_a_few_tokens(folder):
    network, passed = network_on(folder), []
    embedding = network._base._model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, out: passed.append(inputs[0].numel()))
    ids = torch.tensor([[0, *IDS[1:] * 20]])
    for length, most in ((2525, CONTEXT + 1), (2526, 16)):
        passed.clear()
        state = network.absorb(ids[:, :length], None, ids[:, :length] == 0, None)
        assert len(state[0].tokens) > 16
        network(ids[:, length, None], state)
        assert 0 < sum(passed) <= most


def test_only_the_gate_is_stored_and_the_planner_counts_it(network):
    assert sorted(network.stored_tensors()) == ["context", "gate", "gate_inputs", "spelling"]
    counted = architecture_of(network.shape).count_parameters(network.shape)
    assert counted == sum(each.numel() for each in network.parameters())


@pytest.mark.parametrize("kernels", ["off", *INSTRUCTION_SETS])
def test_the_gate_on_given_logits_matches_autograd(kernels):
    torch.manual_seed(0)
    vocab, rows, spec = 300, 37, dataclasses.replace(DEFAULT_SPEC, floor=-20.0)
    evidence, logits = some_evidence(vocab, rows), 3 * torch.randn(rows, vocab)
    context = torch.randn(rows, spec.gate_rows, requires_grad=True)
    weights = new_gate_weights(spec, vocab)
    weights = (weights + 0.1 * torch.randn_like(weights)).requires_grad_()
    targets = evidence.candidates[:, 0].long().clamp(min=0)
    targets[3] = -100
    values = torch.cat([logits, context], -1).double()
    log_probs = portable.log_probs_of_values(values, weights.double(), spec, evidence)
    losses = torch.nn.functional.nll_loss(log_probs, targets, reduction="none")
    inputs = (logits, context, weights, spec, evidence)
    with using_kernels(kernels):
        frozen = FrozenGate(*inputs)
        total = frozen.summed_loss(targets)
        found = [frozen.log_probs(), frozen.token_losses(targets), total]
    found += torch.autograd.grad(total, (context, weights))
    wanted = [log_probs, losses, losses.sum()]
    wanted += torch.autograd.grad(losses.sum(), (context, weights))
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4, check_dtype=False)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("mamba", {}),
        ("bert", {"pad_token_id": 1}),
        ("gemma2", {"final_logit_softcapping": 1.0}),
        ("granite", {"logits_scaling": 4.0}),
    ],
)
def test_a_base_that_would_give_wrong_predictions_is_refused(kind, fields, tmp_path):
    with pytest.raises(InputError, match=f"is a {kind} model, which fastweight cannot run"):
        network_on(make_base(tmp_path, kind, **fields))


def sharded(folder, seed, size):
    """The base's weights, saved beside whatever the folder holds."""
    source = make_base(folder.with_name(f"source-{seed}"), seed=seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.save_pretrained(source / "shards", max_shard_size=size)
    shutil.copy(source / "tokenizer.json", source / "shards")
    return shutil.copytree(source / "shards", folder, dirs_exist_ok=True)


@pytest.mark.parametrize("stale_size", ["3KB", "30KB"])
@pytest.mark.parametrize("is_renamed", [False, True])
def test_only_the_shards_of_the_index_are_loaded(tmp_path, stale_size, is_renamed):
    folder = sharded(sharded(tmp_path / "base", 1, stale_size), 2, "20KB")
    index = folder / "model.safetensors.index.json"
    if is_renamed:
        for name in set(json.loads(index.read_text())["weight_map"].values()):
            (folder / name).rename(folder / f"other-{name}")
        index.write_text(index.read_text().replace('"model-', '"other-model-'))
    found = load_causal_model(find_base(str(folder))).state_dict()
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_two_sets_of_shards_serve_only_a_run_that_began_on_both(tmp_path, caplog):
    folder = sharded(sharded(tmp_path / "base", 1, "3KB"), 2, "20KB")
    merged = find_base(str(folder))._replace(weights=sorted(folder.glob("*.safetensors")))
    earlier = dataclasses.replace(
        PretrainedArchitecture().describe(str(folder)), base_sha256=merged.sha256()
    )
    assert find_unchanged_base(earlier) == merged
    assert "stale shards" in caplog.text
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(InputError, match="Several files"):
        PretrainedArchitecture().describe(str(folder))
