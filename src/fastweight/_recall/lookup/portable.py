"""Recall's lookup in NumPy, and what it takes and gives. reference.py is its definition.

A *slot* is an order of n-gram together with a source: the document, or the corpus.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._recall.ngram_index import (
    MOST_POSITIONS,
    ORDERS,
    Marked,
    NgramIndex,
    Spelling,
    ngram_keys,
    unmarked,
)

# csrc/common/recall.h repeats these. Trained weights depend on every one of them.
SLOTS = 2 * len(ORDERS)
CANDIDATES, FROM_NGRAMS = 16, 12
"""Only the word's two slots fill the last places, or the corpus would crowd out recent names."""
FROM_DOCUMENT, FROM_CORPUS = 16, 32
"""The most occurrences that a slot counts."""
RECENT, HISTORY = 256, 2048
"""The most distinct recent tokens that are listed, and how far back they may lie."""
SUMMARY = 3 * SLOTS + 4


class Query(NamedTuple):
    """The last T tokens of each of B rows, and what each may see."""

    tokens: Marked
    """[B, at least T]. The earlier ones are context, of which HISTORY tokens can matter."""
    bounds: npt.NDArray[np.int64]
    """[B, T, 5]: the token's own position; the start and the stop of the document's positions that
    it sees; and the start and the stop of the corpus's positions that it does not see."""
    document: Sequence[NgramIndex]
    """In the order of their positions."""
    corpus: NgramIndex | None
    spelling: Spelling


class Evidence(NamedTuple):
    """What the lookup found for each position. Lists of tokens end in -1 if they are short."""

    candidates: Tensor
    """[..., CANDIDATES], int32: tokens that followed the same n-grams."""
    hits: Tensor
    """[..., CANDIDATES, SLOTS, 4], uint8: how many of the slot's counted occurrences the candidate
    followed, and how many there are. In the document, also how many are later than the latest of
    them, and the bit length of its distance. All four are 0 if it followed none."""
    summary: Tensor
    """[..., SUMMARY], float32. For each slot: whether it has occurrences, a quarter of the
    logarithm of their number, and the largest share of a candidate. Then an eighth of the logarithm
    of the document's length, whether any corpus is seen, the share of the candidates' places that
    are filled, and 1."""
    recent: Tensor
    """[..., RECENT], int32: the distinct tokens of the document, the latest first."""

    def quotes_corpus(self) -> Tensor:
        """Where the corpus has the longest n-gram, whose slot there is the second."""
        return self.summary[..., 3] > 0

    def map(self, function: Callable[[Tensor], Tensor]) -> "Evidence":
        return Evidence(*(function(each) for each in self))

    def to(self, device: torch.device) -> "Evidence":
        return self.map(lambda each: each.to(device))


def no_evidence(*shape: int) -> Evidence:
    return Evidence(
        torch.full((*shape, CANDIDATES), -1, dtype=torch.int32, device="cpu"),
        torch.zeros((*shape, CANDIDATES, SLOTS, 4), dtype=torch.uint8, device="cpu"),
        torch.zeros((*shape, SUMMARY), dtype=torch.float32, device="cpu"),
        torch.full((*shape, RECENT), -1, dtype=torch.int32, device="cpu"),
    )


Integers = npt.NDArray[np.int64]


class _Occurrences(NamedTuple):
    """Of one slot, for N positions."""

    total: Integers
    successors: Integers
    """[N, the most that are counted], ending in -1."""
    positions: Integers | None
    """Likewise, in the document."""


def look_up(query: Query) -> Evidence:
    rows, length, _ = query.bounds.shape
    evidence = no_evidence(rows * length)
    candidates, hits, summary, recent = (each.numpy() for each in evidence)
    position, start, stop, *hidden = query.bounds.reshape(-1, 5).T
    slots = []
    for row, keys in sorted(
        ngram_keys(query.tokens, length, query.spelling), key=lambda pair: pair[0]
    ):
        slots.append(_in_document(query.document, row, keys.ravel(), start, stop))
        slots.append(_in_corpus(query.corpus, row, keys.ravel(), *hidden))
    # An n-gram occurs only where its shorter end does, so anything else is a clash of hashes.
    for longer, shorter in zip(slots[-5::-1], slots[-3::-1], strict=False):
        longer.total[shorter.total == 0], longer.successors[shorter.total == 0] = 0, -1

    early = _first_distinct([slot.successors for slot in slots[:-2]], FROM_NGRAMS)
    candidates[:] = _first_distinct([early, *(slot.successors for slot in slots[-2:])], CANDIDATES)
    early = np.pad(early, ((0, 0), (0, CANDIDATES - FROM_NGRAMS)), constant_values=-1)
    for slot, (total, successors, positions) in enumerate(slots):
        placed = (early if slot < SLOTS - 2 else candidates)[..., None]
        matches = (successors[:, None] == placed) & (placed >= 0)
        count, counted = matches.sum(2), (successors >= 0).sum(1, keepdims=True)
        hits[:, :, slot, 0], hits[:, :, slot, 1] = count, counted * (count > 0)
        if positions is not None:
            hits[:, :, slot, 2] = later = matches.argmax(2)
            distances = position[:, None] - np.take_along_axis(positions, later, 1)
            hits[:, :, slot, 3] = np.frexp(distances)[1] * (count > 0)
        share = (count / counted.clip(1)).max(1)
        summary[:, 3 * slot : 3 * slot + 3] = np.c_[total > 0, np.log(total.clip(1)) / 4, share]
    sees_corpus = hidden[1] - hidden[0] < (0 if query.corpus is None else query.corpus.stop)
    summary[:, -4:-1] = np.c_[np.log1p(stop - start) / 8, sees_corpus, (candidates >= 0).mean(1)]
    summary[:, -1] = 1

    for row, tokens in enumerate(unmarked(query.tokens).tolist()):
        for at, end in enumerate(range(len(tokens) - length + 1, len(tokens) + 1), row * length):
            first = max(0, end - min(position[at] - start[at] + 1, HISTORY))
            written = tokens[first : max(0, end - position[at] + stop[at])]
            listed = list(dict.fromkeys(reversed(written)))[:RECENT]
            recent[at, : len(listed)] = listed
    return evidence.map(lambda each: each.unflatten(0, (rows, length)))


def _first_distinct(lists: Sequence[Integers], count: int) -> Integers:
    left = np.hstack(lists)
    found = np.empty((len(left), count), np.int64)
    for place in range(count):
        found[:, place] = left[np.arange(len(left)), (left >= 0).argmax(1)]
        left[left == found[:, place, None]] = -1
    return found


def _entry_from(index: NgramIndex, row: int, keys: Integers, position: npt.ArrayLike) -> Integers:
    """Where in the index each n-gram's occurrences from a position onwards begin."""
    place = np.subtract(position, index.first).clip(0, len(index.successors))
    return index.keys[row].searchsorted(keys + place)


def _read_entries(
    index: NgramIndex, row: int, entries: Integers, exists: npt.NDArray[np.bool_]
) -> tuple[Integers, Integers]:
    """Their successors and their positions."""
    places = index.keys[row][entries * exists] % MOST_POSITIONS
    return np.where(exists, index.successors[places], -1), index.first + places


def _in_document(
    indexes: Sequence[NgramIndex], row: int, keys: Integers, start: Integers, stop: Integers
) -> _Occurrences:
    """The latest are counted, the latest first."""
    total, found = np.zeros_like(keys), np.full((2, len(keys), FROM_DOCUMENT), -1)
    for index in reversed(indexes):
        low, high = (_entry_from(index, row, keys, each)[:, None] for each in (start, stop))
        entries = high - 1 - np.arange(FROM_DOCUMENT) + total[:, None]
        exists = (low <= entries) & (entries < high)
        found = np.where(exists, _read_entries(index, row, entries, exists), found)
        total += (high - low)[:, 0]
    return _Occurrences(total, *found)


def _in_corpus(
    index: NgramIndex | None,
    row: int,
    keys: Integers,
    hidden_start: Integers,
    hidden_stop: Integers,
) -> _Occurrences:
    """Those counted are spread evenly over the corpus."""
    if index is None:
        return _Occurrences(np.zeros_like(keys), np.full((len(keys), 1), -1), None)
    edges = (0, hidden_start, hidden_stop, index.stop)
    low, gap_start, gap_stop, high = (_entry_from(index, row, keys, x)[:, None] for x in edges)
    total, numbers = high - low - (gap_stop - gap_start), np.arange(FROM_CORPUS)
    entries = low + numbers * total // total.clip(1, FROM_CORPUS)
    entries += (entries >= gap_start) * (gap_stop - gap_start)
    return _Occurrences(total[:, 0], _read_entries(index, row, entries, numbers < total)[0], None)
