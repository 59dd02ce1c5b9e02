"""Runs that a release left paused at step 4 of 8, and what that release made of them."""

import json
import shutil
from pathlib import Path

import pytest

from support.commands import fastweight, fastweight_json
from support.runs import metrics
from support.tolerances import MEAN_LOSS_ROUNDING

STORED = Path(__file__).parents[1] / "fixtures" / "run-v1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
each_arch = pytest.mark.parametrize("arch", EXPECTED)


@each_arch
def test_the_model_folder_scores_the_same(arch, tmp_path):
    model = shutil.copytree(STORED / arch / "best", tmp_path / "model")
    loss = fastweight_json("eval", model, STORED / "counting.txt")["loss"]
    assert loss == pytest.approx(EXPECTED[arch]["text_loss"], abs=MEAN_LOSS_ROUNDING)


@each_arch
@pytest.mark.parametrize("corpus", [(), (STORED / "counting.txt",)])
def test_the_run_goes_on_the_same(arch, corpus, tmp_path):
    run = shutil.copytree(STORED / arch, tmp_path / "run")
    assert fastweight_json("info", run)["step"] == 4
    assert fastweight_json("train", *corpus, "--out", run)["step"] == 8
    lines = metrics(run)
    assert [line["batch"] for line in lines] == EXPECTED[arch]["batches"]
    # Four steps amplify little: errors reach 5e-7. The rest is room for later kernels.
    assert [line["loss"] for line in lines] == pytest.approx(EXPECTED[arch]["losses"], abs=1e-3)
    assert fastweight("report", run).status == 0
