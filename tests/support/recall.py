"""Recall's evidence, by its definition and for tests of what reads it."""

import numpy as np
import torch

from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.indexing import build_index
from fastweight._recall.lookup import Evidence
from fastweight._recall.spec import DEFAULT_SPEC
from fastweight._recall.spelling import spelling_of
from support import lookup_reference as reference

# The same words can be spelled in several ways, with or without a space before them.
VOCABULARY = [b"", b"a", b" a", b"aa", b"(", b"b", b"ab", b".b", b"a "]
VOCABULARY += [
    b"\n",
    b")",
    b"\n  ",
    b"A",
    b"_",
    b" ",
    b"aB",
    b'"',
    b"[",
    b"}",
    b"'",
    b"\t",
    b"\r\n",
]
VOCABULARY += [*map(str.encode, "é漢"), b"\xe5", b"\0", b"{", b"]", b"=" * 40, b"_b_", b"AB"]
VOCABULARY += [b"%d" % id if id % 3 else b" %d" % id for id in range(len(VOCABULARY), 9001)]
SPELLING = spelling_of(VOCABULARY)


def defined_evidence(
    marked, written=None, corpus=(), hidden=range(0), vocabulary=VOCABULARY, spec=DEFAULT_SPEC
):
    """[1, tokens, ...], where only the first `written` tokens are recalled."""
    ends = range(1, len(marked) + 1)
    found = [
        reference.look_up(spec, vocabulary, marked[:x], min(x, written or x), corpus, hidden)
        for x in ends
    ]
    return Evidence(*(torch.stack(parts)[None] for parts in zip(*found, strict=True)))


def index_of(marked, spec=DEFAULT_SPEC):
    return build_index(np.array(marked, np.int32), spec, SPELLING)


def some_evidence(vocab_size, rows, spec=DEFAULT_SPEC):
    """[rows, ...], from the start of a document, where little is known, to where much is."""
    tokens = (np.random.default_rng(0).zipf(1.3, 400 + rows) % vocab_size).astype(np.int32)
    tokens[[0, 400]] = -1
    corpus = index_of(tokens[:400], spec)
    evidence, _ = DocumentMemory(spec, SPELLING).read(tokens[400:], rows, corpus)
    return evidence.map(lambda each: each[0].clone())


def assert_same_evidence(found, expected):
    for name, x, y in zip(Evidence._fields, found, expected, strict=True):
        torch.testing.assert_close(x, y, msg=lambda problem, name=name: f"{name}: {problem}")
