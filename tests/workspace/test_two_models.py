"""A folder's small model beside a base."""

import threading

import pytest

import fastweight
from fastweight._workspace import advisor
from fastweight._workspace.advisor import Advisor, Cursor
from fastweight._workspace.tree_recall import TreeRecall
from support.bases import make_base
from support.commands import refusal, warm_command
from support.editor import Editor, eventually
from support.projects import project, put_in_cache

TEXT = "".join(project(20, 400).values())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), max_position_embeddings=1024)


@pytest.fixture
def models(run, base, root, tmp_path):
    on_base = fastweight.train(root, tmp_path / "run", base=base, steps=2, window=32).run
    loaded = [fastweight.load(each) for each in (run, on_base)]
    return [TreeRecall(each._starting_point(None, False), each._healer) for each in loaded]


def finished(rounds):
    try:
        while True:
            next(rounds)
    except StopIteration as end:
        return end.value[0]


def test_who_answers(models, monkeypatch):
    (small, base), both, cursor = models, Advisor(), Cursor(TEXT[:-12], "")
    tree = base._network._base.tree
    both.use(base)
    first = finished(small.suggester.search(small.read(*cursor), 0))
    monkeypatch.setattr(advisor, "SURE", 1.1)
    assert finished(both.suggest(small, cursor, 0)) == first
    assert tree.tokens_read == 0  # It had not caught up.

    along = finished(both.suggest(small, Cursor(cursor.prefix + first.text[:1], ""), 0))
    assert (along.text, tree.tokens_read) == (first.text[1:], 0)

    assert not finished(both.suggest(small, Cursor(cursor.prefix + first.text[:1], ""), 0, 0)).text

    reader = threading.Thread(target=both.read_ahead)
    reader.start()
    eventually(lambda: not base._network.unread(base.read(*cursor).scorer.state))
    both.close()
    reader.join(60)
    assert not reader.is_alive()

    both = Advisor()
    both.use(base)
    second = finished(both.suggest(small, cursor, 0))
    assert second == finished(base.suggester.search(base.read(*cursor), 0)) != first
    monkeypatch.setattr(advisor, "SURE", 0)
    assert finished(both.suggest(small, cursor, 0)) == first


def test_the_server_fits_a_base_by_itself_and_only_once(run, root, cache, tmp_path):
    put_in_cache(cache, root, run)
    base = make_base(tmp_path / "base", max_position_embeddings=1024)
    flags, prefix = ("--base", base, "--min-confidence", "0"), "def main(value):\n    va"

    def has_fitted(editor):
        eventually(lambda: editor.has_said(f"Suggesting with {base} too"))
        assert editor.suggest(root / "new.py", prefix)
        return any("Fitting" in each.get("title", "") for each in editor.progress)

    with Editor([root], cache, *flags, command=warm_command()) as editor:
        assert (has_fitted(editor), editor.warnings) == (True, [])
    away = base.rename(tmp_path / "away")
    with Editor([root], cache, *flags, command=warm_command()) as editor:
        assert "There is no folder" in eventually(lambda: editor.warnings)[0]
        assert editor.suggest(root / "new.py", prefix)
        away.rename(base)
        assert not has_fitted(editor)


def test_serve_takes_a_base_only_for_a_folder_of_sources(run, base):
    assert "folder of sources" in refusal("serve", run, "--base", base, "--port", 0)
