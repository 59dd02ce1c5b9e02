"""Validation text: holding it out by each document's own content, and checking that it is new."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from fastweight._text.compression import CHUNK_BYTES
from fastweight._tokens.reading_rules import HELD_OUT_BOUNDS, finds_twins
from fastweight._tokens.spool import GOLDEN_RATIO, Spans, Spool, Texts, span_sizes, total_bytes
from fastweight._tokens.twins import Integers, counterparts, exact_copies, mostly_within

VAL_SHARE = 0.05
VAL_CAP_BYTES = 512 << 10
LARGE_DOCUMENT_BYTES = 256 << 10
SPLITTABLE_BYTES = 1 << 10
LEAST_EXCERPT_BYTES, MOST_EXCERPTS = 4 << 10, 16
PASSAGE_BYTES = 48
"""About ten words. Text seldom repeats that much by chance."""
SAMPLE_BYTES = 512 << 10

_LEAST_LEFT = 0.25
"""If near copies of the validation text leave less, the corpus is simply repetitive."""
_WORD = 8
_FILTER_BITS = 23


def split(spool: Spool, texts: Texts, heads: Integers, reading: int) -> tuple[Spans, Spans]:
    """Return the training and the validation text. Each document shares the fate of the one that
    `heads` names for it, which is the largest of its family."""
    train, val = _split_by_family(spool, texts, heads, reading)
    least = min(HELD_OUT_BOUNDS[reading][0] * total_bytes(texts.spans), VAL_CAP_BYTES / 4)
    if total_bytes(val) < least / 2:  # A few huge families, whose members are only loosely alike.
        return _split_by_family(spool, texts, exact_copies(texts.keys).heads, reading)
    return train, val


def _split_by_family(
    spool: Spool, texts: Texts, heads: Integers, reading: int
) -> tuple[Spans, Spans]:
    sizes = span_sizes(texts.spans)
    keys, first, family = np.unique(texts.keys[heads], return_index=True, return_inverse=True)
    largest = sizes[heads[first]]
    copies = np.bincount(family, sizes).clip(1) / largest.clip(1)
    held = _bytes_to_hold_out(keys, largest, copies, *HELD_OUT_BOUNDS[reading])[family]

    train, val = [texts.spans[held == 0]], [texts.spans[held >= sizes[heads]]]
    for index in np.flatnonzero((held > 0) & (held < sizes[heads])):
        (start, stop), (head_start, head_stop) = texts.spans[[index, heads[index]]].tolist()
        cuts = np.array(_cuts(spool, head_start, head_stop, int(held[index])))
        if texts.keys[index] == keys[family[index]]:
            cuts += start - head_start
        else:
            excerpts = np.append(cuts, head_stop)[: (len(cuts) + 1) // 2 * 2].reshape(-1, 2)
            cuts = np.maximum.accumulate(counterparts(spool, excerpts, start, stop).ravel())
        edges = np.array([start, *cuts, stop])
        pieces = np.column_stack([edges[:-1], edges[1:]])
        train.append(pieces[0::2])
        val.append(pieces[1::2])
    return _in_order(train), _in_order(val)


def in_validation(spool: Spool, texts: Texts, val: Texts, reading: int) -> npt.NDArray[np.bool_]:
    """Which documents are copies of given validation text, or near copies."""
    is_copy, sizes = np.isin(texts.keys, val.keys), span_sizes(texts.spans)
    if not finds_twins(reading):
        return is_copy
    is_near = is_copy | mostly_within(spool, texts.spans, val.spans)
    return is_near if sizes[~is_near].sum() >= _LEAST_LEFT * sizes.sum() else is_copy


def _cuts(spool: Spool, start: int, stop: int, held: int) -> list[int]:
    """Where a document passes from training text to validation text, and back, in turn.

    A long book or log drifts. Its end alone would be a poor sample to judge by, and the model
    would never see the part that is most like what comes next.
    """
    count = min(held // LEAST_EXCERPT_BYTES, MOST_EXCERPTS)
    if count < 2:
        # Moving back to a line's start must not much more than double a short tail.
        return [spool.cut_before(stop - held, max(start, stop - 2 * held - 3))]
    middles = (start + (2 * number + 1) * (stop - start) // (2 * count) for number in range(count))
    half = held // (2 * count)
    return [spool.cut_before(middle + side, start) for middle in middles for side in (-half, half)]


def _in_order(parts: list[Spans]) -> Spans:
    spans = np.concatenate(parts)
    spans = spans[span_sizes(spans) > 0]
    return spans[np.argsort(spans[:, 0])]


def _bytes_to_hold_out(
    keys: np.ndarray, sizes: np.ndarray, copies: np.ndarray, least_share: float, most_share: float
) -> np.ndarray:
    """How much of the head of each family, in the order of their keys."""
    total = round((sizes * copies).sum())
    room = (VAL_CAP_BYTES // 2 // copies).astype(np.int64)
    shares = np.minimum(np.ceil(sizes * VAL_SHARE).astype(np.int64), room)
    wholes = np.where((keys < int(VAL_SHARE * 2**64)) & (sizes <= room), sizes, 0)
    least, most = min(least_share * total, VAL_CAP_BYTES / 4), most_share * total
    for large in (LARGE_DOCUMENT_BYTES, SPLITTABLE_BYTES):
        held = np.where(sizes > large, shares, wholes)
        if least <= (held * copies).sum() <= most:
            held[np.cumsum(held * copies) > VAL_CAP_BYTES] = 0
            return held
    # A handful of short documents: take whole ones if they are a small enough part, or else ends.
    weights = sizes * copies
    held = np.where(np.cumsum(weights) - weights < VAL_SHARE * total, sizes, 0)
    return held if (held * copies).sum() <= min(most, VAL_CAP_BYTES) else np.maximum(shares, 1)


def validation_overlap(spool: Spool, train: Spans, val: Spans) -> float:
    """The share of a sample of the validation bytes that lies in passages of the training text.

    Validation passages start at every byte, so those of the training text need start only at every
    eighth. That misses a few bytes at each end of a copy.
    """
    sample = "".join(spool.sample(val, SAMPLE_BYTES)).encode()
    if len(sample) < PASSAGE_BYTES:
        return 0.0
    hashes = np.empty(len(sample) - PASSAGE_BYTES + 1, np.uint64)
    for offset in range(_WORD):
        hashes[offset::_WORD] = _hash_passages(sample[offset:])
    distinct, which = np.unique(hashes, return_inverse=True)
    shift = np.uint64(64 - _FILTER_BITS)
    may_occur = np.zeros(1 << _FILTER_BITS, bool)  # Spares most passages the binary search.
    may_occur[distinct >> shift] = True
    is_found = np.zeros(len(distinct), bool)
    for chunk in _chunks(spool, train):
        seen = _hash_passages(chunk)
        seen = seen[may_occur[seen >> shift]]
        places = np.minimum(distinct.searchsorted(seen), len(distinct) - 1)
        is_found[places[distinct[places] == seen]] = True
    starts = np.flatnonzero(is_found[which])
    covered = np.minimum(np.diff(starts, append=len(sample)), PASSAGE_BYTES).sum()
    return float(covered / len(sample))


def _hash_passages(data: bytes) -> npt.NDArray[np.uint64]:
    """Of those that start at a multiple of eight bytes."""
    words = np.frombuffer(data, "<u8", len(data) // _WORD)
    words = words ^ (words >> np.uint64(32))  # Multiplying carries bits upwards only.
    hashes = np.zeros(max(len(words) - PASSAGE_BYTES // _WORD + 1, 0), np.uint64)
    for offset in range(PASSAGE_BYTES // _WORD):
        hashes += words[offset : offset + len(hashes)]
        hashes *= GOLDEN_RATIO
    return hashes


def _chunks(spool: Spool, spans: Spans) -> Iterator[bytes]:
    """Spans that touch are read as one, so that many short documents cost no more than a long."""
    gaps = np.flatnonzero(spans[1:, 0] != spans[:-1, 1])
    starts, stops = spans[np.append(0, gaps + 1), 0], spans[np.append(gaps, -1), 1]
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        for edge in range(start, stop, CHUNK_BYTES):
            yield spool.read(edge, min(edge + CHUNK_BYTES + PASSAGE_BYTES, stop))
