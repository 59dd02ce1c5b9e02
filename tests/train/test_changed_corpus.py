"""From the refusal of a changed corpus to a new run that goes on from the old model."""

import json
import shlex

import pytest

from support.commands import fastweight, refusal
from support.corpora import prose, write_files
from support.runs import TINY

FLAGS = ("--include", "*.jsonl", "--exclude", "draft *", "--text-field", "title")


def records(seed):
    fields = ({"title": prose(seed + n, 1), "text": prose(n, 9)} for n in range(20))
    return "".join(json.dumps(each) + "\n" for each in fields)


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"a.jsonl": records(0), "draft 1.jsonl": records(100), "readme.txt": prose(3)}
    write_files(tmp_path / "my notes", files)
    assert fastweight("train", "my notes", "--out", "old", *TINY, "--steps", 1, *FLAGS).status == 0
    return write_files(tmp_path / "my notes", {"b.jsonl": records(200)})


def tune(*arguments):
    outcome = fastweight("train", *arguments, "--steps", 1)
    assert outcome.status == 0, outcome.stderr
    return outcome.stderr


def test_the_advice_works_as_it_is_printed(notes):
    advice = refusal("train", "my notes", "--out", "old").partition("fastweight train ")[2]
    assert "--init-from old" in advice
    assert "40 documents" in tune(*shlex.split(advice))


def test_the_same_corpus_is_read_as_before_unless_a_flag_says_otherwise(notes):
    said = tune(notes, "--out", "new", "--init-from", "old/best")
    assert "40 documents" in said
    assert "--exclude 'draft *' --text-field title, as" in said
    assert "60 documents" in tune(notes, "--out", "all", "--init-from", "new", "--exclude", "x")


def test_another_corpus_is_not_read_with_flags_that_may_not_suit_it(notes, tmp_path):
    write_files(tmp_path / "letters", {"a.txt": prose(1, 50)})
    said = tune("letters", "--out", "new", "--init-from", "old")
    assert "1 document," in said
    assert "was read with --include '*.jsonl'" in said


def test_a_changed_tokenizer_gets_no_such_advice(notes):
    assert "--init-from" not in refusal("train", notes, "--out", "old", "--vocab-size", 290)
