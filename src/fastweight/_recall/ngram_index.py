"""An immutable index from the contexts of some tokens to the places where they occur."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from fastweight._recall.contexts import MULTIPLIER, Context, LastTokens, Marked, Spelling, unmarked

_POSITION_BITS, _HASH_BITS = 24, 39  # csrc/recall_lookup repeats these.
MOST_POSITIONS = 1 << _POSITION_BITS
_KEYS_IN_A_BUCKET = 32

Keys = npt.NDArray[np.int64]


class NgramIndex(NamedTuple):
    keys: Keys
    """[contexts, positions], each row sorted: a context's hash, and below it the place of its end.

    So the occurrences of a context lie side by side, from the earliest to the latest.
    """
    successors: npt.NDArray[np.int32]
    """The token after each position."""
    first: int = 0
    """The number of its first position, when several indexes cover one text."""
    directory: npt.NDArray[np.int32] | None = None
    """A shortcut into a large index: each context's `directory_row`."""

    @property
    def stop(self) -> int:
        return self.first + len(self.successors)


def context_keys(
    tokens: Marked, count: int, contexts: Sequence[Context], spelling: Spelling
) -> Iterator[tuple[int, Keys]]:
    """For each context, its row in an index and the keys of the last `count` tokens of each row.

    Their position bits are zero. The last context comes first, as longer n-grams build on it.
    """
    text = LastTokens(tokens, count, max(each.length for each in contexts), spelling)
    for row in reversed(range(len(contexts))):
        top_bits = contexts[row].hashes(text) * MULTIPLIER >> np.uint64(64 - _HASH_BITS)
        yield row, top_bits.view(np.int64) << _POSITION_BITS


def build_index(
    tokens: Marked, count: int, contexts: Sequence[Context], spelling: Spelling, first: int = 0
) -> NgramIndex:
    """Of the `count` positions before the last token, which is only a successor."""
    keys = np.empty((len(contexts), count), np.int64)
    for row, hashes in context_keys(tokens[:-1], count, contexts, spelling):
        keys[row] = hashes | np.arange(count)
    keys.sort()
    return NgramIndex(keys, unmarked(tokens[len(tokens) - count :]), first)


def index_stream(
    ids: npt.NDArray[np.int32], start_token: int, contexts: Sequence[Context], spelling: Spelling
) -> NgramIndex:
    """Of documents that each begin with the start token. The first id follows the last."""
    ring = np.append(ids, ids[0])
    return build_index(np.where(ring == start_token, ~ring, ring), len(ids), contexts, spelling)


def directory_row(keys: Keys) -> npt.NDArray[np.int32]:
    """Where the sorted keys with each value of their top bits begin, and where the last end."""
    bits = max(1, (len(keys) // _KEYS_IN_A_BUCKET).bit_length())
    starts = keys.searchsorted(np.arange(1 << bits) << _HASH_BITS + _POSITION_BITS - bits)
    return np.append(starts, len(keys)).astype(np.int32)


def merge_indexes(parts: Sequence[NgramIndex]) -> NgramIndex:
    """One index of the positions of consecutive ones."""
    first = parts[0].first
    keys = np.concatenate([part.keys + (part.first - first) for part in parts], axis=1)
    keys.sort()
    return NgramIndex(keys, np.concatenate([part.successors for part in parts]), first)
