"""Recall as its users meet it."""

import dataclasses
import json
import math
import pickle
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import fastweight as api
from fastweight._inference.generation.memory import continue_reading
from fastweight._inference.scoring.scorer import Scorer
from fastweight._model.recipe import Recipe
from fastweight._recall import document_memory
from fastweight._recall.cursors import RecallCursor
from fastweight._recall.spec import DEFAULT_SPEC, FIRST_SPEC
from fastweight._storage.tensor_files import read_noted_tensors
from fastweight._workspace.text_file import TextFile
from fastweight._workspace.tree_recall import TreeRecall
from support.commands import fastweight, fastweight_json, fastweight_process, refusal
from support.forms import using_kernels
from support.models import plain_logits, random_model
from support.runs import metrics
from support.tolerances import MEAN_LOSS_ROUNDING, SUM_ROUNDING, TOKEN_ROUNDING
from support.warm import warm_python

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"d_model": 32, "layers": 1, "window": 32, "batch_size": 16, "vocab_size": 257}


def word(rng):
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=7))


def entry(rng):
    return f"{word(rng)}={word(rng)}\n"


SHARED = [entry(random.Random(number)) for number in range(1000, 1150)]


def ledger(seed, lines=40):
    """Half of its entries are its own and come several times. Other ledgers have the rest."""
    rng = random.Random(seed)
    own = [entry(rng) for _ in range(lines // 6)]
    return "".join(rng.choice(rng.choice([own, SHARED])) for _ in range(lines))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ledgers")
    for name, seeds in (("train", range(60)), ("val", range(60, 64))):
        (folder / name).mkdir()
        for seed in seeds:
            (folder / name / f"{seed:02}.txt").write_text(ledger(seed))
    settings = SMALL | {"steps": 120, "precision": "fp32", "val": folder / "val"}
    return api.train(folder / "train", folder / "run", **settings).run


def evaluate(model, *arguments):
    return fastweight_json("eval", model, *arguments)


def test_it_completes_what_it_read_once_long_ago_and_what_its_corpus_holds(run):
    context, rng = "zqxjkvw=plmokni\n", random.Random(5)
    context += "".join(entry(rng) for _ in range(600))
    model, greedy = api.load(run), {"temperature": 0, "max_tokens": 7}
    assert model.generate(context + "zqxjkvw=", **greedy) == "plmokni"
    assert model.generate("zqxjkvw=", memory=model.read(text=context), **greedy) == "plmokni"
    prompts, answers = zip(*((line[:8], line[8:-1]) for line in SHARED[:20]), strict=True)
    assert model.generate(prompts, **greedy) == list(answers)
    assert not set(api.load(run, recall="document").generate(prompts, **greedy)) & set(answers)


def test_it_copies_tokens_that_its_corpus_lacks(run):
    model, rng = api.load(run), random.Random(6)
    between = "".join(entry(rng) for _ in range(30))
    for number in ("4821390", "9057713", "6203548"):
        prompt = f"{SHARED[0]}zqxjkvw={number}\n{between}zqxjkvw="
        assert model.generate(prompt, temperature=0, max_tokens=7) == number


def test_a_new_run_trains_on_echoes(run, tmp_path, monkeypatch):
    def first_losses(name):
        settings = SMALL | {"steps": 8, "precision": "fp32"}
        run_folder = api.train(run.parent / "train", tmp_path / name, **settings).run
        return [line["loss"] for line in metrics(run_folder)]

    usual = first_losses("usual")
    monkeypatch.setattr(Recipe, "echo_tokens", 0)
    assert first_losses("without") != usual


def test_a_model_uses_the_floor_that_its_spec_names(run):
    model, text = api.load(run), ledger(99)
    usual = model.evaluate(text=text).loss
    recall = model._network.recall
    recall.spec = dataclasses.replace(recall.spec, floor=-1.0)
    assert model.evaluate(text=text).loss > 1.05 * usual


def test_best_has_both_losses_and_eval_finds_each(run):
    note = json.loads(read_noted_tensors(run / "best" / "model.safetensors")[1])
    assert note["val_loss"] < 0.7 * note["val_loss_without_corpus"]
    for model, flags, recall, loss in (
        (run, (), "corpus", note["val_loss"]),
        (run / "best", ("--recall", "corpus"), "corpus", note["val_loss"]),
        (run, ("--recall", "document"), "document", note["val_loss_without_corpus"]),
    ):
        result = evaluate(model, run.parent / "val", *flags)
        assert (result["recall"], result["loss"]) == (
            recall,
            pytest.approx(loss, abs=MEAN_LOSS_ROUNDING),
        )
    assert fastweight_json("generate", run, "--max-tokens", 1)["recall"] == "corpus"
    assert fastweight_json("info", run)["recall"] == "corpus"


@pytest.mark.parametrize(("rate", "is_changed"), [(0.0, False), (1e-3, False), (0.0, True)])
def test_an_arithmetic_code_decodes_and_is_as_long_as_eval_says(run, rate, is_changed):
    model, text, precision = api.load(run), ledger(99, 18), 32
    ids, stored = model._tokenizer.encode(text), model._stored
    if is_changed:
        recall = TreeRecall(model._starting_point(None, False), None)
        corpus = recall.following({"copy": TextFile(f"a near copy\n{text}")}).corpus
        model = api.Model(dataclasses.replace(stored, corpus=corpus))

    def code_with(choose):
        """Narrow an interval once for each token. The model sees only those chosen so far."""
        scorer, low, width, chosen = model._scorer(rate), 0, 1, []
        continue_reading(scorer, [])
        for done in range(1, len(ids) + 1):
            probabilities = scorer.predict()[0][0].double().exp().numpy()
            assert probabilities.sum() == pytest.approx(1, abs=1e-5)
            counts = 1 + (probabilities / probabilities.sum() * (2**precision - 300)).astype(
                np.int64
            )
            edges = [(low << precision) + width * x for x in [0, *counts.cumsum().tolist()]]
            chosen.append(token := choose(done, edges))
            low, width = edges[token], edges[token + 1] - edges[token]
            continue_reading(scorer, [token])
        return low, width, chosen

    low, width, _ = code_with(lambda done, edges: ids[done - 1])
    dropped = width.bit_length() - 1
    code, bits = -(-low >> dropped), precision * len(ids) - dropped

    def decode(done, edges):
        value = code << dropped >> precision * (len(ids) - done)
        return sum(edge <= value for edge in edges) - 1

    assert model._tokenizer.decode(code_with(decode)[2]) == text
    assert bits == pytest.approx(model.evaluate(text=text, adapt=rate).nats / math.log(2), abs=1.1)


@pytest.mark.parametrize("adapt", [(), ("--adapt-rate", 1e-3)])
def test_the_lines_of_score_add_up_to_eval(run, adapt):
    paths = (run.parent / "val", run.parent / "train" / "07.txt", *adapt)
    scored = fastweight_json("score", run, *paths)
    bits = sum(line["bits"] for line in scored["lines"])
    expected = evaluate(run, *paths)["bits_per_byte"] * scored["bytes"]
    assert (scored["recall"], bits) == ("corpus", pytest.approx(expected, rel=100 * SUM_ROUNDING))


def test_a_document_never_recalls_its_own_copy_and_a_near_copy_is_named(run, tmp_path):
    own, edited = run.parent / "train" / "07.txt", tmp_path / "edited.txt"
    edited.write_text(own.read_text() + "\n")
    shutil.copy(own, tmp_path / "renamed.txt")
    loss = evaluate(run, own)["loss"]
    assert evaluate(run, tmp_path / "renamed.txt")["loss"] == loss
    assert api.load(run).evaluate(text=own.read_text()).loss == loss
    assert loss > 2 * evaluate(run, edited)["loss"]
    assert "matches the corpus" not in fastweight("eval", run, own).stderr
    assert "edited.txt matches the corpus" in fastweight("score", run, edited).stderr
    assert (
        "matches the corpus" in fastweight_process("eval", run, "-", input=own.read_text()).stderr
    )


def holds_corpus(folder, tokenizer):
    ids = tokenizer.encode(ledger(7)[:60])
    forms = [ledger(7)[:60].encode(), *(np.array(ids, x).tobytes() for x in ("<u2", "<i4", "<i8"))]
    files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    return any(form in content for form in forms for content in files)


def test_a_copy_of_best_holds_no_corpus_and_says_so(run, tmp_path):
    copy, val = shutil.copytree(run / "best", tmp_path / "copy"), run.parent / "val"
    assert holds_corpus(run, api.load(run)._tokenizer)
    assert not holds_corpus(copy, api.load(run)._tokenizer)
    assert evaluate(copy, val) == evaluate(run, val, "--recall", "document")
    assert "recalls only the document" in fastweight("eval", copy, val).stderr
    assert "Give its run folder" in refusal("eval", copy, val, "--recall", "corpus")
    flags = ("--format", "hf", "--out", tmp_path / "out", "--with-corpus")
    assert "Give its run folder" in refusal("export", copy, *flags)


@pytest.mark.parametrize("format", ["fastweight", "hf"])
@pytest.mark.parametrize("recall", ["corpus", "document"])
def test_an_export_holds_the_corpus_only_if_asked(run, tmp_path, monkeypatch, format, recall):
    out, flags = tmp_path / "out", ["--with-corpus"] * (recall == "corpus")
    assert (
        fastweight_json("export", run, "--format", format, "--out", out, *flags)["recall"] == recall
    )
    ours, text = api.load(run, recall=recall), ledger(99)
    assert holds_corpus(out, ours._tokenizer) == (recall == "corpus")
    if format == "fastweight":
        assert api.load(out).evaluate(text=text) == ours.evaluate(text=text)
        return
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    model = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    ids = torch.tensor([[ours._tokenizer.start_token, *ours._tokenizer.encode(text)]])
    expected = ours.evaluate(text=text).loss
    assert model(ids, labels=ids).loss.item() == pytest.approx(expected, abs=MEAN_LOSS_ROUNDING)
    continued = model.generate(ids, max_new_tokens=40, do_sample=False)[0, ids.shape[1] :]
    assert ours._tokenizer.decode(continued) == ours.generate(text, max_tokens=40, temperature=0)


def test_a_memory_does_not_carry_the_corpus_to_a_model_without_it(run):
    whole, alone = api.load(run), api.load(run, recall="document")
    settings = {"temperature": 0, "max_tokens": 7}
    prompt, answer = SHARED[0][:8], SHARED[0][8:-1]
    assert alone.generate(prompt, memory=whole.read(text="a\n"), **settings) != answer
    assert whole.generate(prompt, memory=alone.read(text="a\n"), **settings) == answer


def test_a_damaged_index_is_refused_and_the_advice_mends_it(run, tmp_path):
    copy, val = shutil.copytree(run, tmp_path / "run"), run.parent / "val"
    keys = next(copy.rglob("keys.npy"))
    keys.write_bytes(keys.read_bytes()[:-1] + b"\x01")
    assert f"`fastweight prepare --out {copy}` mends it" in refusal("eval", copy, val)
    assert evaluate(copy, val, "--recall", "document")["recall"] == "document"
    fastweight_json("prepare", "--out", copy)
    assert evaluate(copy, val) == evaluate(run, val)

    shutil.rmtree(copy / "data")
    assert "recalls only the document" in fastweight("eval", copy, val).stderr
    assert f"prepare CORPUS --out {copy}`" in refusal("eval", copy, val, "--recall", "corpus")
    fastweight_json("prepare", run.parent / "train", "--out", copy)
    assert evaluate(copy, val) == evaluate(run, val)


def test_lost_hashes_of_the_sources_are_not_done_without(run, tmp_path):
    copy, own = shutil.copytree(run, tmp_path / "run"), run.parent / "train" / "07.txt"
    next(copy.rglob("train-sources.bin")).unlink()
    shutil.rmtree(next(copy.rglob("recall")))
    assert "Give the corpus again" in refusal("train", "--out", copy)
    fastweight_json("train", run.parent / "train", "--out", copy)
    assert evaluate(copy, own) == evaluate(run, own)


def test_a_pickled_model_names_its_corpus_rather_than_holds_it(run, tmp_path):
    model = api.load(run)
    (tmp_path / "pickled").write_bytes(pickle.dumps(model))
    assert not holds_corpus(tmp_path, model._tokenizer)
    copy = pickle.loads((tmp_path / "pickled").read_bytes())
    assert copy.evaluate(text=ledger(99)) == model.evaluate(text=ledger(99))


def test_prepare_builds_the_index_unless_recall_is_off(run, tmp_path):
    for name, flags in (("on", ()), ("off", ("--recall", "off")), ("axiom", ("--arch", "axiom"))):
        fastweight_json("prepare", run.parent / "val", "--out", tmp_path / name, *flags)
        assert any((tmp_path / name).rglob("keys.npy")) == (name == "on")


def test_what_a_model_was_not_trained_for_is_refused(run, tmp_path):
    val = run.parent / "val"
    for mode in ("document", "off"):
        assert api.train(val, tmp_path / mode, steps=2, recall=mode, **SMALL).recall == mode
        assert evaluate(tmp_path / mode, val)["recall"] == mode
        assert f"--recall {mode}" in refusal("eval", tmp_path / mode, val, "--recall", "corpus")
        flags = ("--format", "fastweight", "--out", tmp_path / "out", "--with-corpus")
        assert "not trained to recall" in refusal("export", tmp_path / mode, *flags)
        assert f"it has {mode}" in refusal("train", "--out", tmp_path / mode, "--recall", "corpus")
    flags = ("--out", tmp_path / "axiom", "--arch", "axiom", "--recall", "corpus")
    assert "--recall means nothing to axiom" in refusal("train", val, *flags)


def test_fine_tuning_an_old_model_starts_the_gate_neutral(tmp_path):
    base, first = FIXTURES / "run-v1" / "ttt", {}
    for mode in (None, "off"):
        settings = {"init_from": base, "recall": mode, "steps": 1, "precision": "fp32"}
        result = api.train(base.parent / "counting.txt", tmp_path / str(mode), **settings)
        first[result.recall] = metrics(result.run)[0]["loss"]
    assert first["corpus"] == pytest.approx(first["off"], abs=0.005)


def test_a_fine_tuned_run_recalls_only_its_new_corpus(run, tmp_path):
    rng = random.Random(7)
    (tmp_path / "new.txt").write_text("zqxjkvw=plmokni\n" + "".join(entry(rng) for _ in range(99)))
    tuned = api.load(api.train(tmp_path / "new.txt", tmp_path / "run", init_from=run, steps=1).run)
    found = tuned.generate(["zqxjkvw=", SHARED[0][:8]], temperature=0, max_tokens=7)
    assert found[0] == "plmokni"
    assert found[1] != SHARED[0][8:-1]


@pytest.mark.parametrize("choice", ["", "off"])
@pytest.mark.parametrize(
    ("mixer", "spec"),
    [
        ("delta", FIRST_SPEC),
        *((x, DEFAULT_SPEC) for x in ("delta", "attention", "ttt-linear,ttt-mlp")),
    ],
)
def test_decoding_looks_generated_tokens_up_but_never_indexes_them(choice, mixer, spec):
    network = random_model(recall="document", mixer=mixer, attention_window=9, spec=spec)._network
    rng = np.random.default_rng(0)
    prompts = [[network.shape.start_token, *rng.integers(1, 6, size).tolist()] for size in (0, 40)]
    generated = rng.integers(1, 6, (12, 2)).tolist()
    with using_kernels(choice):
        scorers = [Scorer(network) for _ in prompts]
        for scorer, prompt in zip(scorers, prompts, strict=True):
            continue_reading(scorer, prompt[1:])
        cursor = RecallCursor([(each.document, each.pending) for each in scorers], None)
        step = network.decoder([each.predict()[1] for each in scorers], cursor.evidence)
        found = np.stack([cursor.advance(tokens) or step(tokens).copy() for tokens in generated], 1)
    for prompt, new, logits in zip(prompts, zip(*generated, strict=True), found, strict=True):
        expected = plain_logits(network, [*prompt, *new], len(prompt))[len(prompt) :]
        np.testing.assert_allclose(logits, expected, atol=TOKEN_ROUNDING, rtol=0)


@pytest.mark.parametrize("adapt", [False, 1e-3])
def test_a_full_memory_drops_the_oldest_text_and_is_saved_as_it_is(
    run, tmp_path, monkeypatch, adapt
):
    monkeypatch.setattr(document_memory, "CAPACITY", 2048)
    monkeypatch.setattr(document_memory, "_PART", 512)
    model, rng = api.load(run, recall="document"), random.Random(3)
    lines = [entry(rng) for _ in range(500)]
    memory = model.read(text="".join(lines), adapt=adapt)
    memory.save(tmp_path / "memory")
    assert (
        2048
        <= len(read_noted_tensors(tmp_path / "memory")[0]["text"])
        <= 2048 + 512 + DEFAULT_SPEC.reach
    )
    assert sum(len(each.successors) for each in memory._scorer.document.indexes) < 4096
    more, costs = np.array(model._tokenizer.encode("".join(lines[300:]))), []
    for each in (memory, model.load_memory(tmp_path / "memory")):
        costs.append(each._scorer.fork().read(more).losses)
        prompts = [lines[0][:8], lines[-100][:8]]
        old, recent = model.generate(prompts, memory=each, temperature=0, max_tokens=7)
        assert (old == lines[0][8:-1], recent == lines[-100][8:-1]) == (False, True)
    np.testing.assert_allclose(*costs, atol=TOKEN_ROUNDING, rtol=0)


def test_the_losses_do_not_depend_on_how_a_long_text_arrives(monkeypatch):
    monkeypatch.setattr(document_memory, "CAPACITY", 300)
    monkeypatch.setattr(document_memory, "_PART", 128)
    network, row = (
        random_model(recall="document")._network,
        np.random.default_rng(0).integers(1, 5, 3000),
    )
    row[[0, 700]] = ~network.shape.start_token
    scorer = Scorer(network)
    parts = [scorer.read(part).losses for part in np.array_split(row, 77)]
    whole = Scorer(network).read(row).losses
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=TOKEN_ROUNDING, rtol=0)


def test_the_command_says_that_a_saved_memory_holds_the_text(run, tmp_path):
    flags = ("--context", run.parent / "val", "--save-memory", tmp_path / "memory")
    assert "holds the text" in fastweight("generate", run, *flags, "--max-tokens", 1).stderr


def test_the_example_runs(run):
    example = Path(__file__).parents[2] / "examples" / "read_once.py"
    output = subprocess.check_output([warm_python(), example, run], text=True)
    assert output.count("harbour_gate_code = ") == 2
    assert "It completes: " in output
