"""What a model offers once its corpus is a tree that changes."""

import gc
import random
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastweight
from fastweight._inference.suggesting.gap import Gap
from fastweight._text.names import NAME, mentions
from fastweight._workspace import tree_recall
from fastweight._workspace.text_file import TextFile
from fastweight._workspace.tree_recall import TreeRecall
from support.projects import beginning, calls, made_up, module, project

OLD, NEW = "kobalt" + made_up("old"), "kobalt" + made_up("new")
FILES = {path: TextFile(text) for path, text in project().items()}


def without_files(run):
    model = fastweight.load(run, recall="document")
    return TreeRecall(model._starting_point(None, False), model._healer)


def suggestion(recall, prefix, suffix="", path="new.py", min_confidence=None):
    search = recall.suggester.search(recall.read(prefix, suffix, path), min_confidence)
    while True:
        try:
            next(search)
        except StopIteration as end:
            return end.value[0]


def test_after_any_changes_it_suggests_what_a_new_one_does(run, monkeypatch):
    monkeypatch.setattr(tree_recall, "_CHARACTERS_AT_ONCE", 2000)
    recall, files, rng = without_files(run), FILES, random.Random(0)
    prefix = module(99) + beginning(made_up(3))
    for _ in range(12):
        suggestion(recall, prefix)
        kept = {path: file for path, file in files.items() if rng.random() < 0.8}
        files = kept | {str(rng.random()): TextFile(module(rng.random())) for _ in range(8)}
        recall = recall.following(files)
        assert suggestion(recall, prefix) == suggestion(without_files(run).following(files), prefix)
    assert recall.following(dict(files)) is recall
    assert recall.following({}).corpus.ngrams.size == 0


def test_an_earlier_corpus_still_answers_and_is_freed_afterwards(run):
    earlier = without_files(run).following(FILES | {"a.py": TextFile(calls(OLD))})
    later = earlier.following(FILES | {"a.py": TextFile(calls(NEW))})
    for recall, name in ((earlier, OLD), (later, NEW)):
        assert suggestion(recall, beginning(OLD)).text.startswith(name[6:])
    corpus, earlier = weakref.ref(earlier.corpus), None
    gc.collect()
    assert corpus() is None


@pytest.mark.parametrize("path", ["a.py", None], ids=["named", "recognised"])
def test_the_saved_version_of_the_text_being_edited_is_not_quoted(run, path):
    above, below, far = (f"{module(seed)}\n{module(10 * seed)}" for seed in (100, 101, 102))
    saved = f"{above}{beginning(OLD)}{OLD[6:]}(value, 0)\n{below}"
    recall = without_files(run).following(FILES | {"a.py": TextFile(saved)})
    typed = above + beginning(OLD)
    assert suggestion(recall, typed, "\n" + below, "copy.py").text.startswith(OLD[6:])
    assert OLD[6:] not in suggestion(recall, typed, "\n" + below, path, 0).text
    assert suggestion(recall, module(103) + beginning(OLD), "\n" + far, None).text.startswith(
        OLD[6:]
    )


def test_an_unnamed_text_hides_only_its_own_part_of_a_long_file(run):
    parts = [module(seed) for seed in range(100, 120)]
    recall = without_files(run).following(FILES | {"a.py": TextFile(calls(OLD) + "".join(parts))})
    found = suggestion(recall, "".join(parts[10:14]) + beginning(OLD), "\n" + parts[14], None)
    assert found.text.startswith(OLD[6:])


def test_a_name_that_only_the_weights_know_is_not_offered(run):
    renamed = {path: TextFile(x.text.replace("return", "yield")) for path, x in FILES.items()}
    prefix, empty = f"def main(value):\n{calls(OLD)}    ret", without_files(run)
    assert suggestion(empty.following(FILES), prefix).text.startswith("urn")
    assert suggestion(empty.following(renamed), prefix).text == ""
    assert suggestion(empty.following(renamed), prefix, "\n\n# return").text.startswith("urn")
    only_saved = empty.following(renamed | {"new.py": TextFile("return")})
    assert suggestion(only_saved, prefix).text == ""
    empty._network.is_well_read = True
    assert suggestion(empty.following(renamed), prefix).text.startswith("urn")


@pytest.mark.parametrize(
    ("typed", "text", "rest", "is_taken"),
    [
        ("kn", "own(0x1F, 3e9)", "", True),
        ("fresh", "(known)", "", True),
        ("größe = ", "größe", "", True),
        ("# ", "新しい文です", "", True),
        ("a = 4929", "1", "", False),
        ("a = 4929", "1", ", 49291", True),
        ("fresh", "er", "", False),
        ("a = ", "known + other", "", False),
        ("a = ", "know", "", False),
    ],
)
def test_only_the_names_that_a_text_adds_to_must_be_known(typed, text, rest, is_taken):
    assert Gap(typed, rest, has_name="known".__eq__).takes(text.encode()) == is_taken


@given(
    st.lists(st.sampled_from([*"ab1_é 日.", "1111"]), max_size=12).map("".join),
    st.from_regex("[ab_é][ab1]?|1{5}", fullmatch=True),
)
def test_a_text_mentions_just_the_names_that_are_found_in_it(text, name):
    assert mentions(text, name) == (name in NAME.findall(text))
