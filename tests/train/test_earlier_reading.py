"""Runs that began under the first rules of reading, and whose corpus is named again."""

import json
import os
import shutil
from pathlib import Path

import pytest

from fastweight._text import credentials
from fastweight._tokens import preparation
from fastweight._train import prepare as preparing
from support.caches import prepare
from support.commands import fastweight, fastweight_json, refusal
from support.corpora import write_files
from support.formats import LFS_POINTER
from support.made_up_secrets import TEXT
from support.runs import TINY, assert_same_run, metrics

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-v5"
BATCHES = json.loads((FIXTURE / "batches.json").read_text())


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))


def finish(name, *arguments):
    outcome = fastweight("train", *arguments, "--out", name)
    assert outcome.status == 0, outcome.stderr
    assert [line["batch"] for line in metrics(Path(name))] == BATCHES[name]
    return outcome.stderr


def test_with_no_corpus_it_goes_on():
    assert "earlier fastweight" not in finish("misread")


def test_a_corpus_that_is_now_read_differently():
    paused = fastweight("train", "misread-corpus", "--out", "misread", "--stop-after", 6)
    assert "reads the corpus differently. The run goes on from its token cache" in paused.stderr
    assert "Read:" not in finish("misread", "misread-corpus")


def test_a_corpus_that_is_now_refused():
    write_files(Path("misread-corpus"), {"a.txt": LFS_POINTER})
    assert "would refuse the corpus" in finish("misread", "misread-corpus")


def test_a_pattern_may_be_why_plain_text_differs():
    for path in write_files(Path("plain-corpus"), {".gitignore": "[[:lower:]].txt\n!a*"}).iterdir():
        os.utime(path, (0, 0))
    assert "reads the corpus differently" in finish("plain", "plain-corpus")


def test_other_flags_other_paths_and_changed_plain_text_are_still_refused():
    flags = ("--out", "misread", "--exclude", "*.json")
    assert "a change in the text" in refusal("train", "misread-corpus", *flags)
    Path("misread-corpus").rename("another")
    assert "a change in the text" in refusal("train", "another", "--out", "misread")
    write_files(Path("plain-corpus"), {"c.txt": "More words"})
    assert "a change in the text" in refusal("train", "plain-corpus", "--out", "plain")


@pytest.mark.parametrize("lost", ["*/train-00000.bin", "cache.json"])
def test_a_lost_cache_is_rebuilt_with_the_split_that_the_run_began_with(lost):
    [before] = json.loads(Path("plain/data/cache.json").read_text())["val"]
    assert prepare(["plain-corpus"], Path("new")).val.bytes > 2 * before["bytes"]
    next(Path("plain/data").glob(lost)).unlink()
    finish("plain", "plain-corpus")


@pytest.mark.parametrize("flags", [(), ("--keep-secrets",)])
def test_a_run_that_began_on_secrets_goes_on_the_same(corpus, monkeypatch, flags):
    text = write_files(shutil.copytree(corpus, Path("text")), {"a.cfg": TEXT})
    command = ("train", text, *TINY, "--steps", 8, "--out")
    with monkeypatch.context() as earlier:  # As the rules were before they knew of secrets.
        earlier.setattr(preparing, "READING_VERSION", 2)
        earlier.setattr(credentials, "_VALUES", [])
        earlier.setattr(preparation, "READING_VERSION", 2)
        fastweight_json(*command, "straight")
        fastweight_json(*command, "paused", "--stop-after", 4)
    outcome = fastweight(*command, "paused", *flags)
    assert ("reads the corpus differently" in outcome.stderr) == (not flags)
    assert_same_run(Path("paused"), Path("straight"))
