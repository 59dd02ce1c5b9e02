"""Runs that a release left paused at step 4 of 8, and what that release made of them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fastweight as api
import support.mixers  # noqa: F401 (it registers them)
from support.commands import fastweight, fastweight_json, refusal
from support.runs import metrics
from support.tolerances import MEAN_LOSS_ROUNDING

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXT = FIXTURES / "run-v1" / "counting.txt"
EXPECTED = {
    f"{file.parent.name}/{name}": figures
    for file in sorted(FIXTURES.glob("run-v[18]*/expected.json"))
    for name, figures in json.loads(file.read_text()).items()
}
each_run = pytest.mark.parametrize("name", EXPECTED)


@each_run
def test_the_model_folder_scores_the_same(name, tmp_path):
    model = shutil.copytree(FIXTURES / name / "best", tmp_path / "model")
    loss = fastweight_json("eval", model, TEXT)["loss"]
    assert loss == pytest.approx(EXPECTED[name]["text_loss"], abs=MEAN_LOSS_ROUNDING)


@each_run
@pytest.mark.parametrize("corpus", [(), (TEXT,)])
def test_the_run_goes_on_the_same(name, corpus, tmp_path):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    assert fastweight_json("info", run)["step"] == 4
    assert fastweight_json("train", *corpus, "--out", run)["step"] == 8
    lines = metrics(run)
    assert [line["batch"] for line in lines] == EXPECTED[name]["batches"]
    # Four steps amplify little: errors reach 5e-7. The rest is room for later kernels.
    assert [line["loss"] for line in lines] == pytest.approx(EXPECTED[name]["losses"], abs=1e-3)
    assert fastweight("report", run).status == 0


def test_a_run_from_before_mixers_had_names_is_one_of_delta_layers(tmp_path):
    run = shutil.copytree(FIXTURES / "run-v1" / "ttt", tmp_path / "run")
    assert "it has delta" in refusal("train", "--out", run, "--mixer", "attention")
    assert fastweight_json("train", "--out", run, "--mixer", "delta")["step"] == 8


def test_a_stored_corpus_index_is_used_as_it_is():
    name = "run-v8/recall"
    model = api.load(FIXTURES / name, recall="corpus")
    expected = EXPECTED[name]["loss_with_corpus"]
    loss = model.evaluate(text="one two three " * 30).loss
    assert loss == pytest.approx(expected, abs=MEAN_LOSS_ROUNDING)


def test_a_run_from_before_recall_has_none(tmp_path):
    run = shutil.copytree(FIXTURES / "run-v1" / "ttt", tmp_path / "run")
    assert "it has off" in refusal("train", "--out", run, "--recall", "corpus")
    assert fastweight_json("train", "--out", run)["recall"] == api.load(run).recall == "off"
    assert not any(run.rglob("keys.npy"))


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("run-v1/ttt", 1),
        ("run-v8/recall", 2),
        ("run-v8-ttt-layers/ttt-layers", 2),
    ],
)
def test_a_saved_memory_goes_on_as_a_new_one_does(name, version):
    model = api.load(FIXTURES / name)
    saved = model.load_memory(FIXTURES / f"memory-v{version}" / f"{Path(name).name}.safetensors")
    new = model.read(text="one two three " * 30, adapt=0.01)
    found, expected = (each._scorer.predict() for each in (saved, new))
    # Adam turns the rounding of a gradient near zero into a step of a visible size.
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-2)


@pytest.mark.parametrize("name", ["run-v1/ttt", "run-v8/recall"])
def test_a_stored_run_watches_a_log(name):
    model = api.load(FIXTURES / name)
    text = TEXT.read_text().splitlines()[0] + "\nKilled\n"
    limit = model.calibrate(99, log=True)
    assert [x.bits_per_byte > limit for x in model.score(text=text, log=True)] == [False, True]
