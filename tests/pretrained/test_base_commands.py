"""`train --base`, and every command on what it makes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fastweight as api
from support import bases
from support.commands import COMMAND, fastweight, fastweight_json, fastweight_process, refusal
from support.corpora import write_files
from support.models import prose
from support.runs import assert_same_run, metrics
from support.tolerances import MEAN_LOSS_ROUNDING, SUM_ROUNDING

SETTINGS = ("--window", 32, "--steps", 60, "--eval-every", 20, "--precision", "fp32")
HELD_OUT = prose(40, seed=99)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "base-v8"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return bases.make_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_files(
        tmp_path_factory.mktemp("text"), {f"{n}.txt": prose(20, n) for n in range(30)}
    )


@pytest.fixture(scope="module")
def run(base, text, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    assert fastweight_json("train", text, "--base", base, "--out", out, *SETTINGS)["base"] == str(
        base
    )
    return out


@pytest.fixture(scope="module")
def model(run):
    return api.load(run)


def test_it_learns_from_the_corpus_and_reads_past_the_context(run, model):
    alone = api.load(run, recall="document").evaluate(text=HELD_OUT)
    assert alone.tokens > 5 * bases.CONTEXT
    # The base is random, so it does no better than a blind guess, at 5.7 nats.
    assert model.evaluate(text=HELD_OUT).loss < alone.loss < 3
    total, lines = model.evaluate(text=HELD_OUT + "the"), model.score(text=HELD_OUT + "the")
    bits = total.bits_per_byte * total.bytes
    assert sum(line.bits for line in lines) == pytest.approx(bits, rel=SUM_ROUNDING)


def test_the_run_names_the_base_and_holds_none_of_it(base, run):
    shape = json.loads((run / "best" / "config.json").read_text())["shape"]
    assert (shape["base"], shape["base_revision"], len(shape["base_sha256"])) == (
        str(base),
        None,
        64,
    )
    stored = {name for x in run.rglob("*.safetensors") for name in safetensors.torch.load_file(x)}
    assert "gate" in stored
    assert not any("layers" in name or "embed" in name for name in stored)


def test_a_killed_run_ends_with_the_same_bytes(base, text, run, tmp_path):
    out = tmp_path / "run"
    arguments = ("train", text, "--base", base, "--out", out, *SETTINGS, "--checkpoint-every", 7)
    assert fastweight_json(*arguments, "--stop-after", 9)["step"] == 9
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and (out / "metrics.jsonl").read_text().count("\n") < 25:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    shutil.rmtree(out / "data")  # It comes back with the base's tokenizer.
    fastweight_json("train", text, "--out", out)
    assert_same_run(out, run)


def test_it_continues_the_corpus_alike_in_a_batch_and_alone(model):
    prompts = [HELD_OUT[:400] + "the lamp was", "a ferry crossed the"]
    texts = model.generate(prompts, temperature=0, max_tokens=3)
    assert texts == [model.generate(each, temperature=0, max_tokens=3) for each in prompts]
    assert texts[0].startswith(" l")
    assert texts[1].startswith(" s")


@pytest.mark.parametrize("adapt", [False, 0.001])
def test_a_memory_recalls_what_the_base_no_longer_sees(model, adapt, tmp_path):
    memory = model.read(text="the password is xyzzy-QRS\n" + HELD_OUT, adapt=adapt)
    memory.save(tmp_path / "memory")
    loaded = model.load_memory(tmp_path / "memory")
    for each in (memory, loaded):
        found = model.generate("the password is xy", memory=each, temperature=0, stop="\n")
        assert found == "zzy-QRS"
    torch.testing.assert_close(loaded._scorer.predict()[0], memory._scorer.predict()[0])


def test_the_other_commands_work(run, text, tmp_path):
    assert "recall on the frozen" in fastweight("info", run).stdout
    assert fastweight("report", run, "--out", tmp_path / "page.html").stderr == ""
    assert len(fastweight_json("score", run, text / "1.txt", "--log", "--all")["lines"]) == 20
    fastweight_json("export", run, "--format", "fastweight", "--out", tmp_path / "shared")
    shared = fastweight_json("eval", tmp_path / "shared", text / "1.txt")
    assert shared == fastweight_json("eval", run, text / "1.txt", "--recall", "document")
    tuned = fastweight_json(
        "train", text, "--init-from", run, "--out", tmp_path / "r", "--steps", 1
    )
    assert tuned["best_loss"] < 3
    tuning = ("train", text, "--init-from", run, "--out", tmp_path / "other")
    assert "--dropout" in refusal(*tuning, "--dropout", 0.1)
    assert "--base" in refusal("export", run, "--format", "hf", "--out", tmp_path / "hf")
    assert "xiom" in refusal("export", run, "--format", "axiom", "--out", tmp_path / "axiom")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_changed_or_missing_base_is_refused(name, base, text, tmp_path):
    own, out = shutil.copytree(base, tmp_path / "base"), tmp_path / "run"
    fastweight_json("train", text, "--base", own, "--out", out, *SETTINGS, "--stop-after", 1)
    data = (own / name).read_bytes()
    (own / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    for command in (("train", "--out", out), ("eval", out, text)):
        assert "has changed since" in refusal(*command)
    own.rename(tmp_path / "moved")
    assert "There is no folder" in refusal("generate", out)
    assert len(metrics(out)) == 1


@pytest.mark.parametrize(
    "flags",
    ["--d-model 64", "--layers 2", "--mixer attention", "--heads 2", "--arch axiom", "--stabilize",
     "--recall off", "--vocab-size 300", "--tokenizer x.json", "--dropout 0.1"],
)  # fmt: skip
def test_what_cannot_work_is_refused_by_name(flags, base, text, tmp_path):
    message = refusal("train", text, "--base", base, "--out", tmp_path / "run", *flags.split())
    assert flags.split()[0] in message
    assert not (tmp_path / "run").exists()


def with_config(**fields):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | fields))

    return change


def as_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def with_prefix_space(folder):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace('"add_prefix_space":false', '"add_prefix_space":true'))


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (as_pickle, "Pickled weights"),
        (with_config(model_type="own", auto_map={"AutoConfig": "own.Config"}), "Remote code"),
        (with_config(model_type="t5"), "not a causal model"),
        (with_config(quantization_config={"quant_method": "gptq"}), "quantised"),
        (with_config(num_hidden_layers=3), "lacks the weights"),
        (with_config(intermediate_size=24), "Cannot load"),
        (with_config(vocab_size=280), "its tokenizer has"),
        (with_prefix_space, "changes even text"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (
            lambda folder: (folder / "model.safetensors").write_bytes(b"version https"),
            "Cannot load",
        ),
    ],
)
def test_an_unusable_base_gets_one_message(change, phrase, base, text, tmp_path):
    own = shutil.copytree(base, tmp_path / "base")
    (own / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    change(own)
    assert phrase in refusal("train", text, "--base", own, "--out", tmp_path / "run", *SETTINGS)
    assert not (tmp_path / "ran").exists()


def test_a_tokenizer_that_changes_rare_text_says_so_when_it_meets_some(base, text, tmp_path):
    own, out = shutil.copytree(base, tmp_path / "base"), tmp_path / "run"
    spec = json.loads((own / "tokenizer.json").read_text()) | {"normalizer": {"type": "NFC"}}
    (own / "tokenizer.json").write_text(json.dumps(spec))
    trained = fastweight("train", text, "--base", own, "--out", out, "--steps", 1, "--window", 8)
    assert trained.status == 0
    assert "drops or changes" not in trained.stderr
    (tmp_path / "cafe.txt").write_text("cafe\u0301\n" * 2, encoding="utf-8")
    assert fastweight("eval", out, tmp_path / "cafe.txt").stderr.count("drops or changes") == 1


def test_importing_a_base_fetches_no_kernel(base, tmp_path):
    """GPT-Neo's module asks for one. Offline, each attempt is only reported."""
    own = shutil.copytree(base, tmp_path / "base")
    layers = {"num_layers": 2, "num_heads": 2, "attention_types": [[["global"], 2]]}
    with_config(model_type="gpt_neo", **layers)(own)
    (tmp_path / "a.txt").write_text(HELD_OUT, encoding="utf-8")
    command = ("train", tmp_path / "a.txt", "--base", own, "--out", tmp_path / "run")
    said = fastweight_process(*command, env=os.environ | {"HF_HUB_OFFLINE": "1"}).stderr
    assert "lacks the weights" in said
    assert "kernels-community" not in said


def test_without_transformers_the_extra_is_named(base, text, run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "fastweight[hf]" in refusal("train", text, "--base", base, "--out", tmp_path / "run")
    assert "fastweight[hf]" in refusal("generate", run)


def test_a_stored_run_finds_its_base_by_name_and_revision(tmp_path, monkeypatch):
    expected = json.loads((FIXTURE / "expected.json").read_text())
    run = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    snapshot = bases.put_in_download_cache(FIXTURE / "base", tmp_path / "cache", monkeypatch)
    (snapshot.parents[1] / "refs" / "main").write_text("f" * 40)  # The publisher has moved on.
    model = api.load(run, recall="corpus", precision="fp32")
    loss = model.evaluate(text=prose(20, 1)).loss
    assert loss == pytest.approx(expected["loss"], abs=MEAN_LOSS_ROUNDING)
    assert api.load(run).evaluate(text=prose(20, 1)).loss == pytest.approx(loss, rel=0.01)
    saved, new = model.load_memory(FIXTURE / "memory.safetensors"), model.read(text=prose(9, 2))
    torch.testing.assert_close(saved._scorer.predict()[0], new._scorer.predict()[0])
    fastweight_json("train", "--out", run, "--base", bases.NAME)
    assert [line["loss"] for line in metrics(run)] == pytest.approx(expected["losses"], abs=1e-3)
    shutil.rmtree(snapshot)
    assert f"is needed at revision {bases.REVISION}" in refusal("generate", run)
    assert "is not a folder" in refusal("train", tmp_path, "--base", "a/b", "--out", tmp_path / "r")


@pytest.mark.parametrize(
    ("fields", "is_special"),
    [
        ({}, True),
        ({"eos_token_id": [299, 0], "bos_token_id": None}, True),
        ({"eos_token_id": None}, False),
    ],
)
def test_the_end_token_may_have_any_name(text, tmp_path, fields, is_special):
    losses = []
    for name in ("<|endoftext|>", "<|end of sentence|>"):
        base = bases.make_base(tmp_path / f"base-{len(name)}", **fields)
        spec = json.loads((base / "tokenizer.json").read_text().replace("<|endoftext|>", name))
        spec["added_tokens"][0]["special"] = is_special
        (base / "tokenizer.json").write_text(json.dumps(spec))
        run = api.train(text, base.with_suffix(".run"), base=base, steps=20, stop_after=18).run
        api.train(text, run)
        losses.append(api.load(run).evaluate(text=HELD_OUT).loss)
    assert losses[0] == losses[1]
