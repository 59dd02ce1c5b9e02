"""The index, and what training windows find in it."""

import random

import numpy as np
import pytest
import torch

from fastweight._order.windows import Windows
from fastweight._recall import index_files
from fastweight._recall import windows as window_recall
from fastweight._recall.indexing import build_index
from fastweight._recall.likeness import OF_A_QUOTATION
from fastweight._recall.lookup import look_up
from fastweight._recall.ngram_index import as_ring
from fastweight._recall.spec import (
    CORPUS,
    DEFAULT_SPEC,
    DOCUMENT,
    FIRST_SPEC,
    SLOT_SUMMARY,
    SOURCES,
    RecallSpec,
    slot_of,
)
from fastweight._recall.spelling import spelling_of
from fastweight._recall.stored_index import ensure_index
from fastweight._recall.windows import WindowRecall
from fastweight._tokens.spool import content_key
from support.caches import prepare
from support.commands import fastweight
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
    return ensure_index(cache, DEFAULT_SPEC)


def recall_of(cache, size=32, mode="corpus", echo_tokens=0, echo_one_in=3):
    windows, tokenizer = Windows(cache.train, size, 0), cache.tokenizer
    inputs = windows, index_of(cache), DEFAULT_SPEC, spelling_of(tokenizer.vocabulary)
    settings = {"seed": 0, "sees_corpus": mode == "corpus", "echo_tokens": echo_tokens}
    settings |= {"start_token": tokenizer.start_token, "echo_one_in": echo_one_in}
    return WindowRecall(*inputs, **settings), windows


def share_given_away(cache):
    """How often a training window's first candidate is its target."""
    recall, windows = recall_of(cache)
    samples = [(0, index) for index in range(len(windows))]
    return (recall.evidence(samples).candidates[..., 0].numpy() == windows.batch(samples)[1]).mean()


@pytest.mark.parametrize("most_tokens", [1 << 24, 2500])
def test_no_window_finds_its_own_text_or_a_copy_of_it(tmp_path, monkeypatch, most_tokens):
    monkeypatch.setattr(RecallSpec, "most_indexed", most_tokens)
    texts = [noise(seed, 1000) for seed in (0, 1, 0, 2, 3, 1, 3, 0)]
    assert share_given_away(make_cache(tmp_path / "copies", texts)) < 2 / len(LETTERS)


@pytest.mark.parametrize(("count", "length"), [(12, 1000), (1, 20_000)])
def test_only_one_window_in_32_finds_a_twin_and_all_still_find_other_text(
    tmp_path, monkeypatch, count, length
):
    texts = [f"{version}{noise(seed, length)}" for seed in range(count) for version in "123"]
    cache = make_cache(tmp_path, texts)
    assert 1 / len(LETTERS) + 0.005 < share_given_away(cache) < 1 / len(LETTERS) + 1 / 20
    recall, windows = recall_of(cache)
    hidden = recall.query([(0, index) for index in range(len(windows))]).bounds[..., 3:]
    assert (np.diff(hidden) < len(cache.train)).mean() > 0.25
    monkeypatch.setattr(window_recall, "WITH_TWINS_ONE_IN", 1)
    assert share_given_away(cache) > 0.6


def test_a_document_that_the_index_has_no_room_for_does_not_see_its_twins(tmp_path, monkeypatch):
    monkeypatch.setattr(RecallSpec, "most_indexed", 12_000)
    texts = [f"{version}{noise(seed, 1000)}" for seed in range(8) for version in "123"]
    assert share_given_away(make_cache(tmp_path, texts)) < 1 / len(LETTERS) + 1 / 20


@pytest.mark.parametrize("spec", [FIRST_SPEC, DEFAULT_SPEC], ids=["first", "default"])
@pytest.mark.parametrize("at_once", [100, 1 << 18])
def test_the_files_hold_the_index_that_is_built_in_memory(tmp_path, monkeypatch, spec, at_once):
    monkeypatch.setattr(index_files, "_SORTED_AT_ONCE", at_once)
    monkeypatch.setattr(index_files, "_HASHED_AT_ONCE", 97)
    cache = make_cache(tmp_path, [noise(seed, 700, "ab_ (\n)") for seed in range(3)] + ["a" * 999])
    stored, tokenizer = ensure_index(cache, spec, threads=3).ngrams, cache.tokenizer
    ring = as_ring(stored.tokens[:-1], tokenizer.start_token)
    built = build_index(ring, spec, spelling_of(tokenizer.vocabulary))
    for found, expected in zip(stored, built, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_the_index_takes_at_most_24_bytes_a_token(tmp_path):
    """Just past a power of two, where its directory is largest."""
    cache = make_cache(tmp_path, [noise(seed, 2050) for seed in range(16)])
    size = sum(path.stat().st_size for path in index_of(cache).folder.iterdir())
    assert size / len(cache.train) <= DEFAULT_SPEC.index_bytes == 24


def test_past_its_limit_it_samples_all_the_corpus_and_train_and_info_say_so(tmp_path, monkeypatch):
    monkeypatch.setattr(RecallSpec, "most_indexed", 2020)
    texts = [noise(seed, 100) for seed in range(100)]
    index = index_of(make_cache(tmp_path, texts))
    is_held = np.array([index.span_of(content_key([text])) != (0, 0) for text in texts])
    assert is_held.sum() == 20
    assert np.diff(np.flatnonzero(is_held), prepend=0, append=100).max() <= 8
    flags = ("--out", tmp_path / "run", "--steps", 1, "--vocab-size", 257)
    assert "full with an even sample" in fastweight("train", tmp_path / "text", *flags).stderr
    assert "sampled down to 2,020 tokens" in fastweight("info", tmp_path / "run").stdout


@pytest.mark.parametrize("most_tokens", [1 << 24, 150])
def test_windows_find_what_the_definition_does(tmp_path, monkeypatch, caplog, most_tokens):
    monkeypatch.setattr(RecallSpec, "most_indexed", most_tokens)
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
    monkeypatch.setattr(RecallSpec, "most_indexed", 3500)
    cache = make_cache(tmp_path, [noise(x, 3000, "abc") for x in range(3)])
    recall, windows = recall_of(cache, echo_tokens=16)
    samples = [(0, index) for index in range(0, len(windows), 7)]
    together = recall.evidence(samples)
    for row, sample in enumerate(samples):
        alone = recall.evidence([sample])
        assert_same_evidence(alone, together.map(lambda each, row=row: each[row, None]))


@pytest.mark.parametrize("most_tokens", [1 << 24, 10_000])
def test_one_window_in_three_recalls_a_passage_of_its_own_from_far_back(
    tmp_path, monkeypatch, most_tokens
):
    monkeypatch.setattr(RecallSpec, "most_indexed", most_tokens)
    cache = make_cache(tmp_path, [noise(seed, 8000) for seed in range(4)])
    (recall, windows), plain = recall_of(cache, echo_tokens=16), recall_of(cache)[0]
    samples = [(epoch, index) for epoch in range(2) for index in range(1, len(windows) - 1, 4)]
    found, targets = recall.evidence(samples), torch.from_numpy(windows.batch(samples)[1])
    # In noise, only an echo matches 12 tokens. It does so at its last five.
    nearest = slot_of(len(DEFAULT_SPEC.contexts), DOCUMENT)
    is_match = found.summary[..., SLOT_SUMMARY * nearest + 1] >= OF_A_QUOTATION / 128
    assert is_match.sum() / 5 == pytest.approx(len(samples) / 3, rel=0.15)
    assert torch.equal(found.candidates[..., 0][is_match], targets[is_match].int())
    assert found.hits[:, :, 0, 0, 3][is_match].median() > 8
    is_changed = (found.hits != plain.evidence(samples).hits).flatten(1).any(1)
    assert is_changed.sum() == pytest.approx(is_match.any(1).sum(), abs=3)


@pytest.mark.parametrize("size", [1, 2, 16, 17, 100])
def test_an_echo_fits_any_window_and_any_documents(tmp_path, size):
    cache = make_cache(tmp_path, [noise(length, length, "abc") for length in range(1, 30, 2)])
    recall, windows = recall_of(cache, size, echo_tokens=16, echo_one_in=1)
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
    monkeypatch.setattr(index_files, "_LONGEST_PIECE", 3000)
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
