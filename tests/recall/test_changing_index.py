"""Adding documents to an index, replacing them and removing them."""

import random

import numpy as np
import pytest

from fastweight._errors import InputError
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.indexing import build_index
from fastweight._recall.ngram_index import as_ring
from fastweight._recall.spec import DEFAULT_SPEC, FIRST_SPEC, RecallSpec
from support.forms import INSTRUCTION_SETS, using_kernels
from support.recall import SPELLING, assert_same_evidence, defined_evidence


def afresh(documents, spec):
    ids = np.array([id for own in documents.values() for id in (0, *own)], np.int64)
    return build_index(as_ring(ids, 0), spec, SPELLING)


@pytest.mark.parametrize("spec", [FIRST_SPEC, DEFAULT_SPEC], ids=["first", "default"])
@pytest.mark.parametrize(
    ("choice", "changes"), [("off", 60), *((x, 60) for x in INSTRUCTION_SETS), ("", 1000)]
)
def test_after_any_changes_it_is_the_index_that_is_built_afresh(spec, choice, changes):
    rng, documents = random.Random(0), {}
    keys = [rng.getrandbits(64) for _ in range(12)]
    with using_kernels(choice):
        index = CorpusIndex(afresh(documents, spec), spec)
        for _ in range(changes):
            removed = rng.sample(keys, rng.choice([0, 0, 1, 1, 3, 12]))
            lengths = {
                key: rng.choice([0, 5, 40, 200]) for key in rng.sample(keys, rng.randrange(4))
            }
            added = {key: rng.choices(range(1, 32), k=size) for key, size in lengths.items()}
            documents = {
                x: ids for x, ids in documents.items() if x not in (*removed, *added)
            } | added
            index = index.changed(SPELLING, 0, added, removed)
            for found, expected in zip(index.ngrams, afresh(documents, spec), strict=True):
                np.testing.assert_array_equal(found, expected, strict=True)
            for key in keys:
                own = index.ngrams.successors[slice(*index.span_of(key))].tolist()
                assert own == ([*documents[key], 0] if key in documents else [])

        index = index.changed(SPELLING, 0, {1: (last := rng.choices(range(1, 32), k=30))})
        corpus = [id for own in (*documents.values(), last) for id in (-1, *own)]
        text = np.array([-1, *last], np.int32)
        found, _ = DocumentMemory(spec, SPELLING).read(text, len(text), index.ngrams)
    assert_same_evidence(found, defined_evidence(text.tolist(), None, [*corpus, -1], spec=spec))


def test_a_change_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(RecallSpec, "most_indexed", 10)
    index = CorpusIndex(afresh({}, DEFAULT_SPEC), DEFAULT_SPEC).changed(SPELLING, 0, {1: [5] * 9})
    assert index.changed(SPELLING, 0, {1: [6] * 9}).ngrams.size == 10
    with pytest.raises(InputError, match="room for 10 tokens"):
        index.changed(SPELLING, 0, {2: [5]})


def test_a_vocabulary_past_two_bytes_is_indexed_whole():
    spelling, text = np.resize(SPELLING, (70_000, SPELLING.shape[1])), [-1, 66_000, 69_999, 66_000]
    found = []
    for choice in ("off", *INSTRUCTION_SETS):
        with using_kernels(choice):
            ids = np.array(text * 9, np.int32)
            corpus = build_index(ids, DEFAULT_SPEC, spelling)
            found.append(DocumentMemory(DEFAULT_SPEC, spelling).read(ids[:4], 4, corpus)[0])
        assert found[-1].candidates[0, :, 0].tolist() == [66_000, 69_999, 66_000, 0]
        assert_same_evidence(found[-1], found[0])
