"""Measures how much of the validation text also occurs in the training text."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from fastweight._text.compression import CHUNK_BYTES
from fastweight._tokens.spool import Spans, Spool

PASSAGE_BYTES = 48
"""About ten words. Text seldom repeats that much by chance."""
SAMPLE_BYTES = 512 << 10

_WORD = 8
_FILTER_BITS = 23
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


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
        hashes *= _MULTIPLIER
    return hashes


def _chunks(spool: Spool, spans: Spans) -> Iterator[bytes]:
    """Spans that touch are read as one, so that many short documents cost no more than a long."""
    gaps = np.flatnonzero(spans[1:, 0] != spans[:-1, 1])
    starts, stops = spans[np.append(0, gaps + 1), 0], spans[np.append(gaps, -1), 1]
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        for edge in range(start, stop, CHUNK_BYTES):
            yield spool.read(edge, min(edge + CHUNK_BYTES + PASSAGE_BYTES, stop))
