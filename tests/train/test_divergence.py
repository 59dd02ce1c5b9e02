"""Runs that more training would not help."""

import json
import math

import pytest
import torch

import fastweight as api
from fastweight._train import loop, train_step
from support.commands import fastweight, fastweight_json, refusal
from support.corpora import write_files
from support.models import random_model, save
from support.runs import TINY, assert_same_run, metrics
from support.semantic import Project

GUESS = math.log(280)


@pytest.mark.parametrize(
    "flags",
    [
        ("--lr", 30, "--steps", 2000),
        ("--lr", 30, "--time", "10m", "--recall", "off"),
        ("--lr", 100, "--steps", 2000, "--optimizer", "adamw", "--mixer", "attention"),
    ],
)
def test_it_stops_early_keeps_no_model_and_fails(corpus, tmp_path, flags):
    outcome = fastweight("train", corpus, "--out", tmp_path, *TINY, *flags, "--warmup", 1, "--json")
    result = json.loads(outcome.stdout)
    assert (outcome.status, result["stop_reason"], result["best_loss"]) == (1, "diverged", None)
    assert result["step"] < 50
    assert "lower --lr" in outcome.stderr
    assert not (tmp_path / "best").exists()
    assert fastweight_json("info", tmp_path)["stop_reason"] == "diverged"
    with pytest.raises(api.FastweightError, match="diverged"):
        api.train(out=tmp_path)
    assert "has diverged" in refusal("train", "--out", tmp_path, "--steps", 3000)
    assert len(metrics(tmp_path)) == result["step"]


def test_it_stops_at_the_same_step_after_a_pause_or_with_steps_read_late(
    corpus, tmp_path, monkeypatch
):
    command = ("train", corpus, *TINY, "--lr", 30, "--steps", 200, "--eval-every", 99, "--out")
    assert fastweight(*command, tmp_path / "straight").status == 1
    assert fastweight(*command, tmp_path / "paused", "--stop-after", 15).status == 0
    assert fastweight(*command, tmp_path / "paused").status == 1
    assert metrics(tmp_path / "paused") == metrics(tmp_path / "straight")
    monkeypatch.setattr(loop, "runs_ahead", lambda device: True)
    assert fastweight(*command, tmp_path / "late").status == 1
    assert len(metrics(tmp_path / "late")) == len(metrics(tmp_path / "straight"))


def test_a_model_from_before_it_diverged_is_kept(corpus, tmp_path):
    flags = ("--lr", 300, "--warmup", 3000, "--steps", 4000, "--eval-every", 4)
    outcome = fastweight("train", corpus, "--out", tmp_path, *TINY, *flags)
    assert outcome.status == 1
    assert "is kept" in outcome.stderr
    assert api.load(tmp_path).evaluate(corpus).loss < GUESS


def test_the_model_of_a_pause_is_not_left_behind(corpus, tmp_path):
    flags = ("--lr", 300, "--warmup", 3000, "--steps", 4000, "--eval-every", 999)
    assert fastweight_json("train", corpus, "--out", tmp_path, *TINY, *flags, "--stop-after", 4)
    assert (tmp_path / "best").exists()
    assert fastweight("train", "--out", tmp_path).status == 1
    assert not (tmp_path / "best").exists()


def test_a_warning_comes_while_there_is_time_and_only_if_it_is_guessing(corpus, tmp_path):
    command = ("train", corpus, *TINY, "--steps", 40, "--eval-every", 20, "--out")
    told = fastweight(*command, tmp_path / "diverged", "--lr", 1e3).stderr
    assert "At step 20 the model is no better than guessing" in told
    assert "guessing" not in fastweight(*command, tmp_path / "sound").stderr


def test_a_trial_of_one_step_is_no_divergence(corpus, tmp_path):
    flags = ("--steps", 1, "--lr", 1e-9, "--recall", "off")
    outcome = fastweight("train", corpus, "--out", tmp_path, *TINY, *flags)
    assert outcome.status == 0, outcome.stderr
    assert "more --steps" in outcome.stderr
    assert GUESS < api.load(tmp_path).evaluate(corpus).loss < 1.1 * GUESS


def test_a_run_too_short_to_stop_early_still_fails(corpus, tmp_path):
    outcome = fastweight("train", corpus, "--out", tmp_path, *TINY, "--lr", 30, "--steps", 5)
    assert (outcome.status, fastweight_json("info", tmp_path)["stop_reason"]) == (1, "diverged")
    assert not (tmp_path / "best").exists()


def test_fine_tuning_that_begins_far_worse_than_guessing_goes_on(corpus, tmp_path, monkeypatch):
    model = random_model()
    with torch.no_grad():
        model._network.norm *= 200  # It is sure of its wrong guesses.
    flags = ("--init-from", save(model, tmp_path / "base"), "--lr", 1e-6, "--window", 16)
    command = ("train", corpus, "--out", tmp_path / "tuned", "--steps", 99, "--stop-after", 30)
    with monkeypatch.context() as earlier:  # Earlier releases kept no first loss.
        earlier.setattr(train_step, "note_loss", lambda *_: None)
        fastweight_json(*command[:-1], 2, *flags)
    assert fastweight_json(*command, *flags)["stop_reason"] == "stop_after"
    assert min(line["loss"] for line in metrics(tmp_path / "tuned")) > 3 * GUESS


def test_train_semantic_saves_no_diverged_model(tmp_path):
    project = Project(tmp_path, lr=30, step_cap=500, epochs=99, patience=0)
    outcome = project.invoke()
    assert (outcome.status, outcome.stdout) == (1, "")
    assert "diverged" in outcome.stderr
    assert len(metrics(project.run)) < 50
    assert not project.weights.exists()


@pytest.fixture
def little(tmp_path):
    """2 kB of real prose."""
    return write_files(tmp_path / "text", {"a.txt": json.__doc__[:2000]})


@pytest.mark.parametrize("length", [(), ("--time", "2m")])
def test_little_text_stops_while_the_model_is_good(little, tmp_path, length):
    outcome = fastweight("train", little, "--out", tmp_path / "run", *length, "--json")
    result = json.loads(outcome.stdout)
    assert (outcome.status, result["stop_reason"]) == (0, "overfit")
    assert metrics(tmp_path / "run")[-1]["epoch"] < 100
    assert "too little text" in outcome.stderr
    assert "--lr" not in outcome.stderr
    watched = api.train(little, tmp_path / "watched", steps=40, eval_every=1)
    assert result["best_loss"] < 1.1 * watched.best_loss  # That one also anneals sooner.


def test_a_given_number_of_steps_is_kept_to_and_still_gives_the_good_model(little, tmp_path):
    stopped = fastweight_json("train", little, "--out", tmp_path / "run")
    fastweight_json("train", little, "--out", tmp_path / "paused", "--stop-after", 7)
    fastweight_json("train", "--out", tmp_path / "paused")
    assert_same_run(tmp_path / "paused", tmp_path / "run")
    for name, steps in (("run", 200), ("paused", 100)):
        longer = fastweight_json("train", "--out", tmp_path / name, "--steps", steps)
        assert (longer["step"], longer["best_loss"]) == (steps, stopped["best_loss"])
