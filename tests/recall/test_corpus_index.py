"""The index, and what training windows find in it."""

import random

import numpy as np
import pytest
import torch

from fastweight._order.windows import Windows
from fastweight._recall import corpus_index
from fastweight._recall import windows as window_recall
from fastweight._recall.contexts import spelling_of
from fastweight._recall.corpus_index import ensure_index
from fastweight._recall.lookup import look_up
from fastweight._recall.spec import CORPUS, DEFAULT_SPEC, SOURCES
from fastweight._recall.windows import WindowRecall
from fastweight._tokens.spool import content_key
from support.caches import prepare
from support.forms import using_kernels
from support.models import vocabulary_of
from support.recall import assert_same_evidence, defined_evidence

LETTERS = "abcdefghijklmnopqrstuvwxyz"


def noise(seed, length, letters=LETTERS):
    return "".join(random.Random(seed).choices(letters, k=length))


def make_cache(folder, texts, **options):
    (folder / "text").mkdir(parents=True)
    for number, text in enumerate(texts):
        (folder / "text" / f"{number:03}.txt").write_text(text)
    (folder / "val.txt").write_text("held out")
    options = {"val": [folder / "val.txt"], "vocab_size": 257} | options
    return prepare([folder / "text"], folder / "data", **options)


def index_of(cache):
    return ensure_index(cache, DEFAULT_SPEC.contexts)


def recall_of(cache, size=32, mode="corpus", echo_tokens=0):
    windows, tokenizer = Windows(cache.train, size, 0), cache.tokenizer
    inputs = windows, index_of(cache), DEFAULT_SPEC, spelling_of(tokenizer.vocabulary)
    settings = {"seed": 0, "sees_corpus": mode == "corpus", "echo_tokens": echo_tokens}
    return WindowRecall(*inputs, start_token=tokenizer.start_token, **settings), windows


def share_given_away(cache):
    """How often a training window's first candidate is its target."""
    recall, windows = recall_of(cache)
    samples = [(0, index) for index in range(len(windows))]
    return (recall.evidence(samples).candidates[..., 0].numpy() == windows.batch(samples)[1]).mean()


@pytest.mark.parametrize("most_tokens", [1 << 24, 2500])
def test_no_window_finds_its_own_text_or_a_copy_of_it(tmp_path, monkeypatch, most_tokens):
    monkeypatch.setattr(corpus_index, "MOST_TOKENS", most_tokens)
    texts = [noise(seed, 1000) for seed in (0, 1, 0, 2, 3, 1, 3, 0)]
    assert share_given_away(make_cache(tmp_path / "copies", texts)) < 2 / len(LETTERS)
    edited = [f"{number}{text}" for number, text in enumerate(texts)]
    assert share_given_away(make_cache(tmp_path / "edited", edited)) > 0.3


@pytest.mark.parametrize("most_tokens", [1 << 24, 150])
def test_windows_find_what_the_definition_does(tmp_path, monkeypatch, caplog, most_tokens):
    monkeypatch.setattr(corpus_index, "MOST_TOKENS", most_tokens)
    monkeypatch.setattr(window_recall, "SHORT_REACHES", [1000])
    monkeypatch.setattr(window_recall, "WITHOUT_CORPUS_ONE_IN", 10**9)
    monkeypatch.setattr(window_recall, "REACHES_IN_A_CORPUS", 1)
    caplog.set_level("INFO")
    texts = [noise(seed, 60, "abc") for seed in (0, 1, 0, 2)]
    cache = make_cache(tmp_path, texts)
    recall, windows = recall_of(cache, 25)
    assert ("index is full" in caplog.text) == (most_tokens == 150)
    index, start = index_of(cache), cache.tokenizer.start_token
    corpus = [~id if id == start else id for id in [start, *index.ngrams.successors.tolist()]]
    by_document = [
        defined_evidence(
            [~start, *cache.tokenizer.encode(text)],
            None,
            corpus,
            range(*index.span_of(content_key([text]))),
            vocabulary_of(cache.tokenizer),
        )
        for text in texts
    ]
    expected = by_document[0]._make(
        torch.cat(parts, 1)[0] for parts in zip(*by_document, strict=True)
    )
    samples = [(1, number) for number in range(len(windows))]
    places = (np.array([[windows.start(*each)] for each in samples]) + np.arange(25)) % 244
    assert_same_evidence(recall.evidence(samples), expected.map(lambda each: each[places]))


def test_a_window_finds_the_same_in_any_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_index, "MOST_TOKENS", 3500)
    monkeypatch.setattr(window_recall, "ECHO_ONE_IN", 3)
    cache = make_cache(tmp_path, [noise(x, 3000, "abc") for x in range(3)])
    recall, windows = recall_of(cache, echo_tokens=16)
    samples = [(0, index) for index in range(0, len(windows), 7)]
    together = recall.evidence(samples)
    for row, sample in enumerate(samples):
        alone = recall.evidence([sample])
        assert_same_evidence(alone, together.map(lambda each, row=row: each[row, None]))


@pytest.mark.parametrize("most_tokens", [1 << 24, 10_000])
def test_one_window_in_32_recalls_a_passage_of_its_own_from_far_back(
    tmp_path, monkeypatch, most_tokens
):
    monkeypatch.setattr(corpus_index, "MOST_TOKENS", most_tokens)
    cache = make_cache(tmp_path, [noise(seed, 8000) for seed in range(4)])
    (recall, windows), plain = recall_of(cache, echo_tokens=16), recall_of(cache)[0]
    samples = [(epoch, index) for epoch in range(3) for index in range(len(windows))]
    found, targets = recall.evidence(samples), torch.from_numpy(windows.batch(samples)[1])
    # In noise, only an echo matches 12 tokens. It does so at its last five.
    is_match = found.hits[:, :, 0, 0, 0] > 0
    assert is_match.sum() / 5 == pytest.approx(len(samples) / 32, rel=0.3)
    assert torch.equal(found.candidates[..., 0][is_match], targets[is_match].int())
    assert found.hits[:, :, 0, 0, 3][is_match].median() > 8
    is_changed = (found.hits != plain.evidence(samples).hits).flatten(1).any(1)
    assert is_changed.sum() == pytest.approx(is_match.any(1).sum(), abs=3)


@pytest.mark.parametrize("size", [1, 2, 16, 17, 100])
def test_an_echo_fits_any_window_and_any_documents(tmp_path, monkeypatch, size):
    monkeypatch.setattr(window_recall, "ECHO_ONE_IN", 1)
    cache = make_cache(tmp_path, [noise(length, length, "abc") for length in range(1, 30, 2)])
    recall, windows = recall_of(cache, size, echo_tokens=16)
    samples = [(1, index) for index in range(len(windows))]
    with using_kernels("off"):
        expected = recall.evidence(samples)
    assert_same_evidence(recall.evidence(samples), expected)
    assert expected.summary.isfinite().all()


@pytest.mark.parametrize("files", [1, 8])
def test_one_window_in_four_does_without_the_corpus_and_all_do_under_document(tmp_path, files):
    cache = make_cache(tmp_path, [noise(seed, 24_000 // files) for seed in range(files)])
    for mode, share in (("corpus", 3 / 4), ("document", 0)):
        recall, windows = recall_of(cache, mode=mode)
        hits = look_up(recall.query([(0, index) for index in range(len(windows))])).hits
        sees_corpus = hits[:, :, :, CORPUS :: len(SOURCES)].flatten(1).any(1)
        assert sees_corpus.float().mean() == pytest.approx(share, abs=0.05)


def test_all_the_parts_of_a_source_are_hidden_together(tmp_path, monkeypatch):
    """Validation excerpts and a limit on tokens both cut a file into scattered parts."""
    monkeypatch.setattr(corpus_index, "_LONGEST_PIECE", 3000)
    texts = ["\n".join(noise(x, 60, letters) for x in range(5000)) for letters in ("abc", "xyz")]
    cache = make_cache(tmp_path, texts, val=[], max_tokens=100_000)
    index = index_of(cache)
    tokens = np.roll(index.ngrams.successors, 1)
    spans = [index.span_of(content_key([text])) for text in texts]
    assert sum(stop - start for start, stop in spans) == len(tokens)
    for text, (start, stop) in zip(texts, spans, strict=True):
        assert set(cache.tokenizer.decode(tokens[start:stop])) == set(text)
    assert index.span_of(content_key(["another text"])) == (0, 0)


def test_any_damaged_file_is_built_again_to_the_same_bytes(tmp_path, caplog):
    cache = make_cache(tmp_path, [noise(seed, 300) for seed in range(3)])
    whole = {path: path.read_bytes() for path in index_of(cache).folder.iterdir()}
    assert len(whole) == 6
    for path, content in whole.items():
        for damage in (path.unlink, lambda: path.write_bytes(content[:-2] + b"\xff\xff")):  # noqa: B023
            caplog.clear()
            damage()
            index_of(cache)
            assert "Building the corpus index again" in caplog.text
            assert {each: each.read_bytes() for each in whole} == whole
