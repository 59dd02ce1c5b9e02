"""Finding near copies: a vendored file, another edition, or a part of a bundle.

Documents are compared by *fingerprints*: hashes of short passages, without their white space. A
passage is taken or left by its own first bytes, so every copy of it is treated alike.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from fastweight._tokens.spool import GOLDEN_RATIO, Spans, Spool, span_sizes, total_bytes

Integers = npt.NDArray[np.int64]
Prints = npt.NDArray[np.uint64]

_PASSAGE, _WORD, _READ_AT_ONCE = 32, 8, 1 << 17
# One passage in so many is taken. A large corpus gets the wider spacing, to bound the memory.
_SPACINGS, _ENOUGH_PRINTS = (16, 512), 1 << 19
_FEWEST_SHARED = 3
_MOST_HOLDERS = 32
"""A passage that more documents have, such as a licence or a system prompt, makes no twins."""


class Families(NamedTuple):
    """A *family* is a document with its copies and its twins."""

    heads: Integers
    """For each document, the number of the largest one in its family."""
    distinct_share: float
    """Of the text, if what a family repeats counts once."""


def exact_copies(keys: Prints) -> Families:
    _, first, copy = np.unique(keys, return_index=True, return_inverse=True)
    return Families(first[copy], distinct_share=1.0)


def find_families(spool: Spool, spans: Spans, keys: Prints) -> Families:
    """A document joins a larger one that has half of its fingerprints.

    It joins only one, so a file that is all header does not tie together those that begin with it.
    """
    by_size = np.lexsort((keys, span_sizes(spans)))
    is_distinct = np.append(True, keys[by_size[1:]] != keys[by_size[:-1]])
    distinct, ranks = by_size[is_distinct], np.empty_like(by_size)
    ranks[by_size] = is_distinct.cumsum() - 1
    holders, largest, total = _holders(spool, spans[distinct])
    # Comparing each holder only with the next larger one and the largest keeps the work linear.
    (shared,) = np.nonzero(holders != largest)
    own, larger, largest = holders[shared], holders[shared + 1], largest[shared]
    pairs = np.r_[own, own[larger != largest]], np.r_[larger, largest[larger != largest]]
    parents = _parents(*pairs, np.bincount(holders, minlength=len(distinct)))
    while not np.array_equal(parents, further := parents[parents]):
        parents = further
    repeated = (parents[own] == parents[larger]).sum() / max(total, 1)
    share = (1 - repeated) * total_bytes(spans[distinct]) / total_bytes(spans)
    return Families(distinct[parents[ranks]], float(share))


def mostly_within(spool: Spool, spans: Spans, others: Spans) -> npt.NDArray[np.bool_]:
    """Which documents have half of their fingerprints in the other ones."""
    holders, last, _ = _holders(spool, np.concatenate([spans, others]))
    totals, shared = (
        np.bincount(each, minlength=len(spans))[: len(spans)]
        for each in (holders, holders[last >= len(spans)])
    )
    return _are_twins(shared, totals)


def _are_twins(shared: Integers, totals: Integers) -> npt.NDArray[np.bool_]:
    return (2 * shared >= totals) & (shared >= _FEWEST_SHARED)


def _holders(spool: Spool, spans: Spans) -> tuple[Integers, Integers, int]:
    """The numbers of the spans that have each telling fingerprint, in order; the last of them
    beside each; and how many there would be with the common fingerprints too."""
    ranked, mask = _ranked_prints(spool, spans), np.uint64((1 << len(spans).bit_length()) - 1)
    (lasts,) = np.nonzero(ranked ^ np.append(ranked[1:], ~ranked[-1:]) > mask)
    holders, counts = (ranked & mask).view(np.int64), np.diff(lasts, prepend=-1)
    is_telling = counts <= _MOST_HOLDERS
    last = holders[lasts[is_telling]].repeat(counts[is_telling])
    return holders[is_telling.repeat(counts)], last, len(ranked)


def _ranked_prints(spool: Spool, spans: Spans) -> Prints:
    """Sorted and distinct, each with the number of its span in its lowest bits."""
    spacing = np.clip(1 << (total_bytes(spans) // _ENOUGH_PRINTS).bit_length(), *_SPACINGS)
    in_order, bits = spans[:, 0].argsort(), np.uint64(len(spans).bit_length())
    (starts, stops), found = spans[in_order].T.copy(), [np.empty(0, np.uint64)]
    for prints, firsts, lasts in _fingerprints(spool, starts[0], stops[-1], int(spacing)):
        places = starts.searchsorted(firsts, side="right") - 1
        ranked = prints >> bits << bits | in_order[places].astype(np.uint64)
        found.append(_distinct(ranked[lasts < stops[places]]))
    return _distinct(np.concatenate(found))


def _distinct(values: Prints) -> Prints:
    values.sort()
    return values[values != np.append(values[1:], ~values[-1:])]


def _parents(smaller: Integers, larger: Integers, totals: Integers) -> Integers:
    pairs, shared = np.unique(smaller * len(totals) + larger, return_counts=True)
    smaller, larger = np.divmod(pairs, len(totals))
    are_twins = _are_twins(shared, totals[smaller])
    parents = np.arange(len(totals))
    np.maximum.at(parents, smaller[are_twins], larger[are_twins])
    return parents


def counterparts(spool: Spool, excerpts: Spans, start: int, stop: int) -> Spans:
    """Where a twin, which lies from `start` to `stop`, has the same text as some excerpts."""
    spacing = int(np.clip(span_sizes(excerpts).min() // 64, 1, _SPACINGS[1]))
    prints, places = _all_fingerprints(spool, start, stop, spacing)
    found = []
    for first, last in excerpts.tolist():
        own, own_places = _all_fingerprints(spool, first, last, spacing)
        _, here, there = np.intersect1d(own, prints, assume_unique=True, return_indices=True)
        if 4 * len(here) > min(len(own), len(prints)):
            shifts = np.sort(places[there] - own_places[here])
            edges = np.clip(shifts[len(shifts) // 2] + [first, last], start, stop).tolist()
            found.append([x if x == stop else spool.cut_before(x, start) for x in edges])
    return np.array(sorted(found), np.int64).reshape(-1, 2)


def _all_fingerprints(spool: Spool, start: int, stop: int, spacing: int) -> tuple[Prints, Integers]:
    """Those that occur once, and where they begin."""
    prints, places, _ = zip(*_fingerprints(spool, start, stop, spacing), strict=True)
    distinct, first, counts = np.unique(np.hstack(prints), return_index=True, return_counts=True)
    return distinct[counts == 1], np.hstack(places)[first[counts == 1]]


def _fingerprints(
    spool: Spool, start: int, stop: int, spacing: int
) -> Iterator[tuple[Prints, Integers, Integers]]:
    """Some at a time, with the places of each passage's first byte and its last."""
    text, places = np.empty(0, np.uint8), np.empty(0, np.int64)
    for edge in range(start, max(stop, start + 1), _READ_AT_ONCE):
        data = np.frombuffer(spool.read(edge, min(edge + _READ_AT_ONCE, stop)), np.uint8)
        (kept,) = np.nonzero(data > ord(" "))
        text = np.concatenate([text[1 - _PASSAGE :], data[kept]])
        places = np.concatenate([places[1 - _PASSAGE :], edge + kept])
        words: Prints = np.ndarray(max(len(text) - _WORD + 1, 0), "<u8", text, strides=1)
        beginnings = words[: max(len(text) - _PASSAGE + 1, 0)] * GOLDEN_RATIO
        (taken,) = np.nonzero(beginnings <= np.uint64((2**64 - 1) // spacing))
        prints = beginnings[taken]
        for offset in range(_WORD, _PASSAGE, _WORD):
            prints = (prints ^ prints >> np.uint64(32) ^ words[taken + offset]) * GOLDEN_RATIO
        yield prints, places[taken], places[taken + _PASSAGE - 1]
