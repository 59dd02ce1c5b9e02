"""Models trained here, served by the real Axiom engine."""

import pytest

import fastweight as api
from support.axiom import GOLDEN, each_mode
from support.axiom_engine import engine_loss, needs_engine
from support.commands import fastweight, fastweight_json
from support.corpora import prose, write_files
from support.semantic import Project, one_thread  # noqa: F401
from support.tolerances import ENGINE_ROUNDING, MEAN_LOSS_ROUNDING

TEXT = f"{prose(99, 6)}<eos>{prose(98, 6)}"  # The token, but the state goes on through it.
SHAPE = ("--arch", "axiom", "--d-model", 16, "--layers", 2, "--vocab-size", 300, "--inner-lr", 0.05)
RECIPE = ("--window", 32, "--batch-size", 4, "--steps", 30)


@pytest.fixture
def corpus(tmp_path):
    return write_files(tmp_path / "text", {f"{seed}.txt": prose(seed, 20) for seed in range(20)})


def our_loss(model, folder):
    text = write_files(folder, {"held-out.txt": TEXT}) / "held-out.txt"
    result = fastweight_json("eval", model, text)
    assert result["tokens"] < 512  # The engine reads no further.
    return result["loss"]


def export(model, folder):
    outcome = fastweight("export", model, "--format", "axiom", "--out", folder)
    assert outcome.status == 0, outcome.stderr
    return folder / "model.bin"


@needs_engine
def test_line_ends_are_scored_as_the_engine_scores_them(tmp_path):
    weights, text = GOLDEN / "plain.bin", "one\r\ntwo\rthree\r\n" * 9
    (path := tmp_path / "dos.txt").write_bytes(text.encode())
    theirs = pytest.approx(
        engine_loss(weights, GOLDEN / "tokenizer.json", text), abs=ENGINE_ROUNDING
    )
    assert fastweight_json("eval", weights, path)["loss"] == theirs
    assert api.load(weights).evaluate(path).loss == theirs
    assert api.load(weights).evaluate(path, raw=False).loss != theirs


@needs_engine
@each_mode
def test_the_engine_agrees_on_a_model_from_train(corpus, tmp_path, stabilize, gate):
    mode = ["--stabilize"] * stabilize + ["--learned-gate"] * gate
    fastweight_json("train", corpus, "--out", tmp_path / "run", *SHAPE, *RECIPE, *mode)
    weights = export(tmp_path / "run", tmp_path / "served")
    theirs = engine_loss(weights, weights.with_name("tokenizer.json"), TEXT)
    assert theirs < 5  # An untrained model has ln 300 = 5.7, whatever its weights.
    assert our_loss(tmp_path / "run", tmp_path) == pytest.approx(theirs, abs=ENGINE_ROUNDING)
    assert our_loss(weights, tmp_path) == pytest.approx(theirs, abs=ENGINE_ROUNDING)


@needs_engine
@each_mode
def test_the_engine_agrees_on_a_model_from_train_semantic(corpus, tmp_path, stabilize, gate):
    tokenizer = tmp_path / "trained.json"
    project = Project(tmp_path, corpus_out=corpus, bpe=tokenizer, dmodel=16, nlayers=2)
    project.train(step_cap=60, inner_lr=0.05, ttt_stabilize=stabilize, learned_gate=gate)
    theirs = engine_loss(project.weights, tokenizer, TEXT)
    assert theirs < 5
    assert our_loss(project.weights, tmp_path) == pytest.approx(theirs, abs=ENGINE_ROUNDING)


def test_arch_axiom_resumes_bit_for_bit(corpus, tmp_path):
    arguments = ("train", corpus, *SHAPE, *RECIPE, "--stabilize", "--learned-gate", "--out")
    fastweight_json(*arguments, tmp_path / "straight")
    assert fastweight_json(*arguments, tmp_path / "paused", "--stop-after", 11)["step"] == 11
    fastweight_json(*arguments, tmp_path / "paused")
    for name in ("metrics.jsonl", "best/model.safetensors"):
        paused, straight = (tmp_path / run / name for run in ("paused", "straight"))
        assert paused.read_bytes() == straight.read_bytes()


def test_train_goes_on_from_a_bin_file(corpus, tmp_path):
    project = Project(tmp_path, corpus_out=corpus, bpe=tmp_path / "trained.json")
    project.train(step_cap=60, learned_gate=1, inner_lr=0.05)
    before = our_loss(project.weights, tmp_path)
    arguments = ("train", corpus, "--init-from", project.weights, *RECIPE, "--out")
    fastweight_json(*arguments, tmp_path / "idle", "--lr", 1e-9, "--optimizer", "adamw")
    assert our_loss(tmp_path / "idle", tmp_path) == pytest.approx(before, abs=MEAN_LOSS_ROUNDING)
    moved = (tmp_path / "trained.json").rename(tmp_path / "moved.json")
    fastweight_json(*arguments, tmp_path / "further", "--tokenizer", moved)
    assert our_loss(export(tmp_path / "further", tmp_path / "served"), tmp_path) < before - 0.05
