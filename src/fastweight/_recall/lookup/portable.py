"""Recall's lookup in NumPy, and what it takes and gives. The tests hold its definition."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._recall.contexts import Marked, Spelling, unmarked
from fastweight._recall.ngram_index import MOST_POSITIONS, NgramIndex, context_keys
from fastweight._recall.spec import (
    CORPUS,
    DOCUMENT,
    OVERALL_SUMMARY,
    SLOT_SUMMARY,
    SOURCES,
    RecallSpec,
    slot_of,
)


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


class Evidence(NamedTuple):
    """What the lookup found for each position. Lists of tokens end in -1 if they are short."""

    candidates: Tensor
    """[..., candidates], int32: tokens that followed the same contexts."""
    hits: Tensor
    """[..., candidates, slots, 4], uint8: how many of the slot's counted occurrences the candidate
    followed, and how many there are. In the document, also how many are later than the latest of
    them, and the bit length of its distance. All four are 0 if it followed none."""
    summary: Tensor
    """[..., summary], float32. For each slot: whether it has occurrences, a quarter of the
    logarithm of their number, and the largest share of a candidate. Then an eighth of the logarithm
    of the document's length, whether any corpus is seen, the share of the candidates' places that
    are filled, and 1."""
    recent: Tensor
    """[..., recent], int32: the distinct tokens of the document, the latest first."""

    def quotes_corpus(self) -> Tensor:
        """Where the corpus has the first context, which is the most telling."""
        return self.summary[..., SLOT_SUMMARY * slot_of(0, CORPUS)] > 0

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


Integers = npt.NDArray[np.int64]


class _Occurrences(NamedTuple):
    """Of one slot, for N positions."""

    total: Integers
    successors: Integers
    """[N, the most that are counted], ending in -1."""
    positions: Integers | None
    """Likewise, in the document."""


def look_up(query: Query) -> Evidence:
    spec, (rows, length, _) = query.spec, query.bounds.shape
    evidence = no_evidence(spec, rows * length)
    candidates, hits, summary, recent = (each.numpy() for each in evidence)
    position, start, stop, *hidden = query.bounds.reshape(-1, 5).T
    found, listed = _find_occurrences(query), {0: np.empty((rows * length, 0), np.int64)}
    for room in dict.fromkeys(spec.places):
        adding = [x.successors for slot, x in found.items() if _room(spec, slot) == room]
        listed[room] = _first_distinct([listed[max(listed)], *adding], room)
    candidates[:] = listed[spec.candidates]

    for slot, (total, successors, positions) in found.items():
        room = _room(spec, slot)
        placed, own = listed[room][..., None], hits[:, :room, slot]
        matches = (successors[:, None] == placed) & (placed >= 0)
        count, counted = matches.sum(2), (successors >= 0).sum(1, keepdims=True)
        own[..., 0], own[..., 1] = count, counted * (count > 0)
        if positions is not None:
            own[..., 2] = later = matches.argmax(2)
            distances = position[:, None] - np.take_along_axis(positions, later, 1)
            own[..., 3] = np.frexp(distances)[1] * (count > 0)
        share = (count / counted.clip(1)).max(1)
        columns = slice(SLOT_SUMMARY * slot, SLOT_SUMMARY * (slot + 1))
        summary[:, columns] = np.c_[total > 0, np.log(total.clip(1)) / 4, share]
    sees_corpus = hidden[1] - hidden[0] < (0 if query.corpus is None else query.corpus.stop)
    overall = np.log1p(stop - start) / 8, sees_corpus, (candidates >= 0).mean(1), np.ones(len(stop))
    summary[:, -OVERALL_SUMMARY:] = np.column_stack(overall)

    for row, tokens in enumerate(unmarked(query.tokens).tolist()):
        for at, end in enumerate(range(len(tokens) - length + 1, len(tokens) + 1), row * length):
            first = max(0, end - min(position[at] - start[at] + 1, spec.history))
            written = tokens[first : max(0, end - position[at] + stop[at])]
            latest = list(dict.fromkeys(reversed(written)))[: spec.recent]
            recent[at, : len(latest)] = latest
    return evidence.map(lambda each: each.unflatten(0, (rows, length)))


def _find_occurrences(query: Query) -> dict[int, _Occurrences]:
    """By slot, in the order of the slots."""
    spec, found = query.spec, dict[int, _Occurrences]()
    seen, hidden = np.split(query.bounds.reshape(-1, 5).T[1:], 2)
    contexts, length = spec.contexts, query.bounds.shape[1]
    for row, keys in context_keys(query.tokens, length, contexts, query.spelling):
        keys = keys.ravel()
        near = _in_document(query.document, row, keys, spec.from_document, seen)
        far = _in_corpus(query.corpus, row, keys, spec.from_corpus, hidden)
        found[slot_of(row, DOCUMENT)], found[slot_of(row, CORPUS)] = near, far
        if row + 1 < len(contexts) and contexts[row].implies(contexts[row + 1]):
            for source in SOURCES:  # Where only this one matches, it is a clash of hashes.
                own, implied = found[slot_of(row, source)], found[slot_of(row + 1, source)]
                own.total[implied.total == 0], own.successors[implied.total == 0] = 0, -1
    return dict(sorted(found.items()))


def _room(spec: RecallSpec, slot: int) -> int:
    return spec.places[slot // len(SOURCES)]


def _first_distinct(lists: Sequence[Integers], count: int) -> Integers:
    left = np.hstack(lists)
    found = np.empty((len(left), count), np.int64)
    for place in range(count):
        found[:, place] = left[np.arange(len(left)), (left >= 0).argmax(1)]
        left[left == found[:, place, None]] = -1
    return found


def _entry_from(index: NgramIndex, row: int, keys: Integers, position: npt.ArrayLike) -> Integers:
    """Where in the index each context's occurrences from a position onwards begin."""
    place = np.subtract(position, index.first).clip(0, len(index.successors))
    return index.keys[row].searchsorted(keys + place)


def _read_entries(
    index: NgramIndex, row: int, entries: Integers, exists: npt.NDArray[np.bool_]
) -> tuple[Integers, Integers]:
    """Their successors and their positions."""
    places = index.keys[row][entries * exists] % MOST_POSITIONS
    return np.where(exists, index.successors[places], -1), index.first + places


def _in_document(
    indexes: Sequence[NgramIndex], row: int, keys: Integers, most: int, seen: Integers
) -> _Occurrences:
    """The latest `most` are counted, the latest first. `seen` is [2, N]: starts and stops."""
    total, found = np.zeros_like(keys), np.full((2, len(keys), most), -1)
    for index in reversed(indexes):
        low, high = (_entry_from(index, row, keys, each)[:, None] for each in seen)
        entries = high - 1 - np.arange(most) + total[:, None]
        exists = (low <= entries) & (entries < high)
        found = np.where(exists, _read_entries(index, row, entries, exists), found)
        total += (high - low)[:, 0]
    return _Occurrences(total, *found)


def _in_corpus(
    index: NgramIndex | None, row: int, keys: Integers, most: int, hidden: Integers
) -> _Occurrences:
    """Those counted are spread evenly over the corpus. `hidden` is [2, N]: starts and stops."""
    if index is None:
        return _Occurrences(np.zeros_like(keys), np.full((len(keys), 1), -1), None)
    edges = (0, *hidden, index.stop)
    low, gap_start, gap_stop, high = (_entry_from(index, row, keys, x)[:, None] for x in edges)
    total, numbers = high - low - (gap_stop - gap_start), np.arange(most)
    entries = low + numbers * total // total.clip(1, most)
    entries += (entries >= gap_start) * (gap_stop - gap_start)
    return _Occurrences(total[:, 0], _read_entries(index, row, entries, numbers < total)[0], None)
