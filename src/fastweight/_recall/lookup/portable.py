"""Recall's lookup in NumPy, and what it takes and gives. The tests hold its definition."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._recall.indexing.portable import hashes_of
from fastweight._recall.layout import layout_summary
from fastweight._recall.likeness import OF_A_QUOTATION, latest_first, likeness
from fastweight._recall.ngram_index import Integers, NgramIndex
from fastweight._recall.spec import (
    CORPUS,
    DOCUMENT,
    OVERALL_SUMMARY,
    SLOT_SUMMARY,
    SOURCES,
    RecallSpec,
    slot_of,
)
from fastweight._recall.spelling import LastTokens, Marked, Spelling, unmarked

_LIKENESS_IN_A_HIT, _LIKENESS_IN_A_SUMMARY = 5, 128


class Query(NamedTuple):
    """The last T tokens of each of B rows, and what each may see."""

    tokens: Marked
    """[B, at least T]. Of the earlier ones, only the spec's `history` can matter."""
    bounds: npt.NDArray[np.int64]
    """[B, T, 5]: the token's own position; the start and the stop of the document's positions that
    it sees; and the start and the stop of the corpus's positions that it does not see."""
    document: Sequence[NgramIndex]
    """In the order of their positions."""
    corpus: NgramIndex | None
    spec: RecallSpec
    spelling: Spelling
    echoes: Mapping[int, NgramIndex] = {}
    """By row: a first part of the document, which only that row sees."""


class Evidence(NamedTuple):
    """What the lookup found for each position. Lists of tokens end in -1 if they are short."""

    candidates: Tensor
    """[..., candidates], int32: tokens that followed the same contexts."""
    hits: Tensor
    """[..., candidates, slots, 4], uint8: how many of the slot's counted occurrences the candidate
    followed, and how many there are. In the document, also how many are later than the latest of
    them, and the bit length of its distance. Among the nearest, those two are how many are nearer,
    and a fifth of its likeness. All four are 0 if it followed none."""
    summary: Tensor
    """[..., summary], float32. For each slot: whether it has occurrences, a quarter of the
    logarithm of their number (among the nearest, the greatest likeness over 128), and the largest
    share of a candidate. Then an eighth of the logarithm of the document's length, whether any
    corpus is seen, the share of the candidates' places that are filled, 1, and any layout."""
    recent: Tensor
    """[..., recent], int32: the distinct tokens of the document, the latest first."""

    def quotes_corpus(self, spec: RecallSpec) -> Tensor:
        """Where the corpus has about the last dozen tokens."""
        if not spec.nearest:
            return self.summary[..., SLOT_SUMMARY * slot_of(0, CORPUS)] > 0
        best = self.summary[..., SLOT_SUMMARY * slot_of(len(spec.contexts), CORPUS) + 1]
        return best >= OF_A_QUOTATION / _LIKENESS_IN_A_SUMMARY

    def map(self, function: Callable[[Tensor], Tensor]) -> "Evidence":
        return Evidence(*(function(each) for each in self))

    def to(self, device: torch.device) -> "Evidence":
        return self.map(lambda each: each.to(device))


@functools.cache
def evidence_layout(spec: RecallSpec) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and the type of each part, for one position."""
    return [
        ((spec.candidates,), torch.int32),
        ((spec.candidates, spec.slots, 4), torch.uint8),
        ((spec.summary_size,), torch.float32),
        ((spec.recent,), torch.int32),
    ]


def no_evidence(spec: RecallSpec, *positions: int) -> Evidence:
    return Evidence._make(
        torch.full((*positions, *shape), empty, dtype=dtype, device="cpu")
        for (shape, dtype), empty in zip(evidence_layout(spec), (-1, 0, 0, -1), strict=True)
    )


class _Occurrences(NamedTuple):
    """Of one slot, for N positions."""

    total: Integers
    successors: Integers
    """[N, the most that are counted], ending in -1."""
    positions: Integers
    likeness: Integers


def look_up(query: Query) -> Evidence:
    evidence = _look_up_shared(query)
    for row, echo in query.echoes.items():
        own = query._replace(tokens=query.tokens[row, None], bounds=query.bounds[row, None])
        found = _look_up_shared(own._replace(document=[echo, *query.document]))
        for place, each in zip(evidence, found, strict=True):
            place[row] = each[0]
    return evidence


def _look_up_shared(query: Query) -> Evidence:
    spec, (rows, length, _) = query.spec, query.bounds.shape
    evidence = no_evidence(spec, rows * length)
    candidates, hits, summary, recent = (each.numpy() for each in evidence)
    position, start, stop, *hidden = query.bounds.reshape(-1, 5).T
    text = LastTokens(query.tokens, length, spec.reach, query.spelling)
    found, first = _find_occurrences(query, text), np.empty((rows * length, 0), np.int64)
    if spec.nearest:
        found += [_nearest(found[x :: len(SOURCES)], spec.nearest) for x in SOURCES]
        both = _joined(found[-len(SOURCES) :])
        first = np.take_along_axis(both.successors, (-both.likeness).argsort(1, "stable"), 1)
    rooms = np.repeat([*spec.places, spec.candidates], len(SOURCES)).tolist()
    listed, adds = {0: first}, len(SOURCES) * len(spec.contexts)
    for room in dict.fromkeys(spec.places):
        adding = [x.successors for x, own in zip(found[:adds], rooms, strict=False) if own == room]
        listed[room] = _first_distinct([listed[max(listed)], *adding], room)
    candidates[:] = listed[spec.candidates]

    for slot, (total, successors, positions, alike) in enumerate(found):
        row, source = divmod(slot, len(SOURCES))
        placed, own = listed[rooms[slot]][..., None], hits[:, : rooms[slot], slot]
        matches = (successors[:, None] == placed) & (placed >= 0)
        count, counted = matches.sum(2), (successors >= 0).sum(1, keepdims=True)
        own[..., 0], own[..., 1], later = count, counted * (count > 0), matches.argmax(2)
        amount, share = np.log(total.clip(1)) / 4, (count / counted.clip(1)).max(1)
        if row == len(spec.contexts):
            amount = alike[:, 0] / _LIKENESS_IN_A_SUMMARY
            nearness = np.take_along_axis(alike, later, 1) // _LIKENESS_IN_A_HIT
            own[..., 2], own[..., 3] = later, nearness * (count > 0)
        elif source == DOCUMENT:
            distances = position[:, None] - np.take_along_axis(positions, later, 1)
            own[..., 2], own[..., 3] = later, np.frexp(distances)[1] * (count > 0)
        summary[:, SLOT_SUMMARY * slot :][:, :SLOT_SUMMARY] = np.c_[total > 0, amount, share]
    sees_corpus = hidden[1] - hidden[0] < (0 if query.corpus is None else query.corpus.stop)
    overall = np.log1p(stop - start) / 8, sees_corpus, (candidates >= 0).mean(1), np.ones(len(stop))
    rest = summary[:, SLOT_SUMMARY * spec.slots :]
    rest[:, :OVERALL_SUMMARY] = np.column_stack(overall)
    if spec.sees_layout:
        rest[:, OVERALL_SUMMARY:] = layout_summary(text.bytes).reshape(len(rest), -1)

    for row, tokens in enumerate(unmarked(query.tokens).tolist()):
        for at, end in enumerate(range(len(tokens) - length + 1, len(tokens) + 1), row * length):
            oldest = max(0, end - min(position[at] - start[at] + 1, spec.history))
            written = tokens[oldest : max(0, end - position[at] + stop[at])]
            latest = list(dict.fromkeys(reversed(written)))[: spec.recent]
            recent[at, : len(latest)] = latest
    return evidence.map(lambda each: each.unflatten(0, (rows, length)))


def _find_occurrences(query: Query, text: LastTokens) -> list[_Occurrences]:
    """For each context's slots, in their order."""
    spec, contexts = query.spec, query.spec.contexts
    seen, hidden = np.split(query.bounds.reshape(-1, 5).T[1:], 2)
    search = _Search(hashes_of(text, spec).reshape(len(contexts), -1), text, spec)
    sources = search.in_document(query.document, seen), search.in_corpus(query.corpus, hidden)
    for total, successors, *_ in sources:
        for row in reversed(range(len(contexts) - 1)):
            if contexts[row].implies(contexts[row + 1]):  # Matching alone, it is a clash of hashes.
                total[row, total[row + 1] == 0], successors[row, total[row + 1] == 0] = 0, -1
    return [
        _Occurrences(*(x[row] for x in each)) for row in range(len(contexts)) for each in sources
    ]


def _joined(slots: Sequence[_Occurrences]) -> _Occurrences:
    totals, *lists = zip(*slots, strict=True)
    return _Occurrences(np.sum(totals, 0), *map(np.hstack, lists))


def _nearest(slots: Sequence[_Occurrences], most: int) -> _Occurrences:
    """The distinct ones that are most alike, and of equals the latest."""
    total, successors, positions, alike = _joined(slots)
    ranks = alike << 54 | (positions - positions.min(1, keepdims=True)) << 24 | successors
    ranks = -np.sort(-ranks)
    ranks[:, 1:][ranks[:, 1:] == ranks[:, :-1]] = -1
    ranks = -np.sort(-ranks)[:, :most]
    return _Occurrences(total, np.where(ranks < 0, -1, ranks % 2**24), ranks, ranks.clip(0) >> 54)


def _first_distinct(lists: Sequence[Integers], count: int) -> Integers:
    left = np.hstack(lists)
    found = np.empty((len(left), count), np.int64)
    for place in range(count):
        found[:, place] = left[np.arange(len(left)), (left >= 0).argmax(1)]
        left[left == found[:, place, None]] = -1
    return found


class _Search:
    """For all contexts at once, so its results have one more dimension, which comes first."""

    def __init__(self, hashes: Integers, text: LastTokens, spec: RecallSpec) -> None:
        self._hashes, self._spec = hashes, spec
        self._present = latest_first(text) if spec.nearest else None

    def in_document(self, indexes: Sequence[NgramIndex], seen: Integers) -> _Occurrences:
        """The latest are counted, the latest first. `seen` is [2, N]: starts and stops."""
        found = self._none(self._spec.from_document, seen[0])
        for index in reversed(indexes):
            low, high = index.entries_from(self._hashes, seen[:, None])[..., None]
            entries = high - 1 - np.arange(self._spec.from_document) + found.total[..., None]
            self._read(index, entries, (low <= entries) & (entries < high), seen[0], found)
            found.total[:] += (high - low)[..., 0]
        return found

    def in_corpus(self, index: NgramIndex | None, hidden: Integers) -> _Occurrences:
        """Those counted are spread evenly over the corpus. `hidden` is [2, N]: starts and stops."""
        most, starts = self._spec.from_corpus, np.zeros_like(hidden[0])
        found = self._none(most, starts)
        if index is not None:
            edges = np.array([starts, *hidden, starts + index.stop])[:, None]
            low, gap_start, gap_stop, high = index.entries_from(self._hashes, edges)[..., None]
            total, numbers = high - low - (gap_stop - gap_start), np.arange(most)
            entries = low + numbers * total // total.clip(1, most)
            entries += (entries >= gap_start) * (gap_stop - gap_start)
            self._read(index, entries, numbers < total, starts, found)
            found.total[:] = total[..., 0]
        return found

    def _none(self, most: int, starts: Integers) -> _Occurrences:
        zeros = np.zeros((*self._hashes.shape, most), np.int64)
        return _Occurrences(0 * self._hashes, zeros - 1, zeros + starts[:, None], zeros)

    def _read(
        self,
        index: NgramIndex,
        entries: Integers,
        exists: npt.NDArray[np.bool_],
        starts: Integers,
        found: _Occurrences,
    ) -> None:
        contexts, rows, _ = exists.nonzero()
        places = index.places_of(contexts, entries[exists])
        found.successors[exists] = index.successors[places]
        found.positions[exists] = positions = index.first + places
        if self._present is not None:
            seen = positions - starts[rows] + 1
            found.likeness[exists] = likeness(index, places, seen, self._present, rows)
