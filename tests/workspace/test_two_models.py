"""A folder's small model beside a base."""

import threading

import pytest

import fastweight
from fastweight._workspace import advisor
from fastweight._workspace.advisor import Advisor, Cursor
from fastweight._workspace.tree_recall import TreeRecall
from support.bases import make_base
from support.commands import refusal
from support.editor import eventually
from support.projects import project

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
    own = small.suggester.search(small.read(*cursor), 0)
    monkeypatch.setattr(advisor, "SURE", 1.1)
    assert finished(both.suggest(small, cursor, 0)) == (first := finished(own))
    assert tree.tokens_read == 0  # It had not caught up.

    along = finished(both.suggest(small, Cursor(cursor.prefix + first.text[:1], ""), 0))
    assert (along.text, tree.tokens_read) == (first.text[1:], 0)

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


def test_serve_takes_a_base_only_for_a_folder_of_sources(run, base):
    assert "folder of sources" in refusal("serve", run, "--base", base, "--port", 0)
