"""Our own commands on a Hugging Face export."""

import json
import shutil
from pathlib import Path

import pytest

import fastweight as api
from support import bases
from support.commands import fastweight_json, refusal
from support.tolerances import MEAN_LOSS_ROUNDING

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN, TEXT = FIXTURES / "run-v8" / "recall", "one two three " * 30


def exported(folder, *flags):
    fastweight_json("export", RUN, "--format", "hf", "--out", folder, *flags)
    return folder


def loss(path, **options):
    return api.load(path, **options).evaluate(text=TEXT).loss


def test_it_scores_as_its_run_does(tmp_path):
    alone, whole = exported(tmp_path / "alone"), exported(tmp_path / "whole", "--with-corpus")
    assert loss(whole) == loss(RUN) != loss(alone)
    assert loss(alone) == loss(whole, recall="document") == loss(RUN, recall="document")
    assert "does not hold" in refusal("generate", alone, "--recall", "corpus")


@pytest.mark.parametrize("version", ["v1", "v3", "v4"])
def test_each_version_opens(version):
    """The fixtures lack the files that only transformers reads. The losses are their runs'."""
    folder = FIXTURES / "hugging-face"
    expected = json.loads((folder / "expected.json").read_text())[version]
    found = fastweight_json("eval", folder / version, FIXTURES / "run-v1" / "counting.txt")["loss"]
    assert found == pytest.approx(expected, abs=MEAN_LOSS_ROUNDING)


def test_the_checksum_file_holds_until_it_is_deleted(tmp_path):
    folder = shutil.copytree(FIXTURES / "hugging-face" / "v3", tmp_path / "hf")
    shutil.copy(FIXTURES / "hugging-face" / "checksum-v1.json", folder / "fastweight-checksum.json")
    before, weights = loss(folder), (folder / "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-8] + bytes(8))
    assert "delete its fastweight-checksum.json" in refusal("generate", folder)
    (folder / "fastweight-checksum.json").unlink()
    assert loss(folder) == pytest.approx(before, rel=0.5)


def test_what_is_not_ours_or_not_whole_is_refused(tmp_path):
    assert "--base" in refusal("generate", bases.make_base(tmp_path / "base"))
    folder = exported(tmp_path / "hf")
    assert "came from" in refusal("export", folder, "--format", "hf", "--out", tmp_path / "again")
    config = json.loads((folder / "config.json").read_text())
    for change, phrase in (({"format_version": 99}, "Upgrade"), ({"shape": {}}, "damaged")):
        (folder / "config.json").write_text(json.dumps(config | change))
        assert phrase in refusal("generate", folder)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(tmp_path / "base" / "tokenizer.json", folder)
    assert "tokenizer.json is not the one" in refusal("generate", folder)
