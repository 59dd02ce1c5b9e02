"""Making and changing an index, in NumPy."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from fastweight._recall.ngram_index import HASH_BITS, Integers, KeyFormat, NgramIndex, packed
from fastweight._recall.spec import RecallSpec
from fastweight._recall.spelling import MULTIPLIER, LastTokens, Marked, Spelling, unmarked

NO_SPANS = np.empty((0, 2), np.int64)
_HASHED_AT_ONCE = 1 << 14


def hashes_of(text: LastTokens, spec: RecallSpec) -> Integers:
    """[contexts, ...]"""
    hashes = np.stack([each.hashes(text) for each in spec.contexts])
    return (hashes * MULTIPLIER >> np.uint64(64 - HASH_BITS[spec.key_bytes])).view(np.int64)


def context_hashes(tokens: Marked, count: int, spec: RecallSpec, spelling: Spelling) -> Integers:
    """[contexts, count], for the last tokens."""
    hashes = np.empty((len(spec.contexts), count), np.int64)
    for start in range(0, count, _HASHED_AT_ONCE):
        stop = min(start + _HASHED_AT_ONCE, count)
        text = LastTokens(tokens[: len(tokens) - count + stop], stop - start, spec.reach, spelling)
        hashes[:, start:stop] = hashes_of(text, spec)
    return hashes


def build_index(
    tokens: Marked,
    spec: RecallSpec,
    spelling: Spelling,
    first: int = 0,
    skipped: int = 0,
    find_hashes: Callable[[Marked, int, RecallSpec, Spelling], Integers] = context_hashes,
) -> NgramIndex:
    """The `skipped` tokens only lead up to the others, and the last is only a successor."""
    count, lead = len(tokens) - 1 - skipped, max(0, skipped - spec.reach)
    hashes = find_hashes(tokens[lead:-1], count, spec, spelling)
    lead += np.flatnonzero(tokens[lead : skipped + 1] < 0).max(initial=0)
    ids = unmarked(tokens[lead:]).astype(KeyFormat(spec.key_bytes, 0).id_dtype(len(spelling)))
    return NgramIndex(*packed(hashes, np.arange(count), spec.key_bytes), ids, first)


def splice(index: NgramIndex, added: NgramIndex, removed: Integers = NO_SPANS) -> NgramIndex:
    """Without some spans of places [n, 2], which are apart and in order, and with more at its end.

    For whole documents, that is the very index which `build_index` would make of the new text.
    """
    (hashes, places), (more_hashes, more_places) = index.unpacked(), added.unpacked()
    is_kept = np.ones(index.size, bool)
    for start, stop in removed.tolist():
        is_kept[start:stop] = False
    stays, shape = is_kept[places], (len(hashes), int(is_kept.sum()))
    hashes, places = hashes[stays].reshape(shape), (is_kept.cumsum() - 1)[places[stays]]
    places = np.hstack([places.reshape(shape), more_places + shape[1]])
    keys = packed(np.hstack([hashes, more_hashes]), places, index.keys.itemsize)
    return NgramIndex(*keys, spliced_tokens(index, added, removed), index.first)


def spliced_tokens(
    index: NgramIndex, added: NgramIndex, removed: Integers
) -> npt.NDArray[np.integer]:
    parts = np.split(index.tokens, removed.ravel() + len(index.tokens) - index.size)
    return np.concatenate([*parts[::2], added.successors])
