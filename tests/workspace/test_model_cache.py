"""What is kept of a folder's training, and for how long."""

import os
import time

import pytest

from fastweight._text.read_options import ReadOptions
from fastweight._workspace import model_cache, trainer
from fastweight._workspace.model_cache import Entry, Record
from fastweight._workspace.text_file import TextFile
from fastweight._workspace.tree_recall import TreeRecall
from support.corpora import write_files
from support.projects import scanned


def numbered(start, stop, indent=""):
    return {"a": TextFile("".join(f"{indent}line {number}\n" for number in range(start, stop)))}


@pytest.mark.parametrize("size", [200, 50_000])
def test_drift_is_the_share_of_the_lines_that_are_new_or_gone(size):
    record = Record.of(numbered(0, size), is_quick=False)
    assert record.drift(numbered(0, size, "\t")) == 0
    assert record.drift(numbered(0, size // 2)) == pytest.approx(0.5, abs=0.05)
    assert record.drift(numbered(0, 2 * size)) == pytest.approx(0.5, abs=0.05)
    assert record.drift(numbered(size // 5, size + size // 5)) == pytest.approx(0.2, abs=0.05)
    assert record.drift(numbered(size, 2 * size)) > 0.99


def test_each_folder_and_way_of_reading_has_an_entry_of_its_own(cache):
    ways = (ReadOptions(), ReadOptions(keep_secrets=True), ReadOptions(exclude=("a",)))
    paths = {Entry.of(root, options).path for root in ("/a/src", "/b/src") for options in ways}
    assert len(paths) == 6
    assert {path.parent for path in paths} == {cache / "fastweight" / "folders"}


def test_an_unfinished_training_goes_on_unless_the_tree_has_moved_far(tmp_path):
    entry = Entry(tmp_path / "entry")
    entry.set_up_training(numbered(0, 100), is_quick=False)
    entry.run.mkdir()
    entry.set_up_training(numbered(10, 110), is_quick=False)
    assert entry.run.exists()
    entry.set_up_training(numbered(50, 150), is_quick=False)
    assert not entry.run.exists()


def test_the_entries_used_longest_ago_make_room_unless_they_are_training(tmp_path, monkeypatch):
    monkeypatch.setattr(model_cache, "MOST_BYTES", 250_000)
    entries = [Entry(write_files(tmp_path / name, {"weights": bytes(100_000)})) for name in "abcde"]
    with entries[1].claim():
        for age, entry in enumerate(reversed(entries)):
            os.utime(entry.path, (1000 - age, 1000 - age))
        entries[0].mark_as_used()
        Entry(tmp_path / "new").set_up_training(numbered(0, 10), is_quick=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "e", "new"]


def test_a_finished_training_leaves_one_model_and_none_of_the_text(root, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "QUICK_SECONDS", 2)
    entry = Entry(write_files(tmp_path / "folders/entry", {"model-0/config.json": "{}"}))
    entry.set_up_training(files := scanned(root).saved, is_quick=True)
    trainer._train(entry, "", time.monotonic())
    assert list(entry.path.iterdir()) == [model := entry.latest_model()]
    assert Record.read(model) == Record.of(files, is_quick=True)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    assert TreeRecall.load(model).corpus.ngrams.size == 0
