"""An immutable index from the n-grams of some tokens to the places where they occur.

Token ids here are *marked*: `~t` is token `t` opening a document, which no n-gram reaches past.

Where the text ends inside a word, the word so far takes the place of the 1-gram. It is hashed by
its bytes, so a name is found again even if a space or a bracket before it has changed its tokens.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

ORDERS = (12, 6, 4, 3, 2, 1)
"""The lengths of the n-grams, in the order in which their successors become candidates."""
POSITION_BITS = 24
MOST_POSITIONS = 1 << POSITION_BITS
# csrc/recall_lookup repeats these.
_MULTIPLIER, _HASH_BITS = np.uint64(0x9E3779B97F4A7C15), 39
_KEYS_IN_A_BUCKET = 32

Marked = npt.NDArray[np.int32]
Keys = npt.NDArray[np.int64]
Spelling = npt.NDArray[np.int64]
"""[vocab, 2]: the hash of the word that a token ends with, and the factor by which it scales the
hash of the word before it. That is 0 unless the token lies wholly inside a word."""


class NgramIndex(NamedTuple):
    keys: Keys
    """[orders, positions], each row sorted: an n-gram's hash, and below it the place of its end.

    So the occurrences of an n-gram lie side by side, from the earliest to the latest.
    """
    successors: npt.NDArray[np.int32]
    """The token after each position."""
    first: int = 0
    """The number of its first position, when several indexes cover one text."""
    directory: npt.NDArray[np.int32] | None = None
    """A shortcut into a large index: each order's `directory_row`."""

    @property
    def stop(self) -> int:
        return self.first + len(self.successors)


def unmarked(tokens: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return np.maximum(tokens, ~tokens)


def spelling_of(vocabulary: Iterable[bytes]) -> Spelling:
    rows = []
    for token in vocabulary:
        word, polynomial = re.split(rb"\W", token)[-1], 0
        for byte in word:
            polynomial = (polynomial * int(_MULTIPLIER) + byte) % 2**64
        is_inside = bool(token) and word == token
        rows.append((polynomial, is_inside * pow(int(_MULTIPLIER), len(word), 2**64)))
    return np.array(rows, np.uint64).view(np.int64)


def _word_hashes(tokens: Marked, count: int, spelling: Spelling) -> npt.NDArray[np.uint64]:
    """Of the word that each of the last tokens ends with, or 0. There must be ORDERS[0] more."""
    endings, scales = np.moveaxis(
        spelling.view(np.uint64)[unmarked(tokens)] * (tokens >= 0)[..., None], -1, 0
    )
    words = np.zeros((*tokens.shape[:-1], count), np.uint64)
    for first in range(1, ORDERS[0] + 1):
        words = words * scales[..., first : first + count] + endings[..., first : first + count]
    return words


def ngram_keys(tokens: Marked, count: int, spelling: Spelling) -> Iterator[tuple[int, Keys]]:
    """For each order, its row in an index and the keys of the last `count` tokens of each row.

    Their position bits are zero. The tokens before them are only context.
    """
    padding = [(0, 0)] * (tokens.ndim - 1) + [(max(0, ORDERS[0] + count - tokens.shape[-1]), 0)]
    tokens = np.pad(tokens, padding, constant_values=-1)[..., -count - ORDERS[0] :]
    values, continues = unmarked(tokens).astype(np.uint64) + np.uint64(1), tokens >= 0
    running = np.zeros((*tokens.shape[:-1], count), np.uint64)
    reaches = np.ones(running.shape, bool)
    for order in range(1, ORDERS[0] + 1):
        earlier = np.s_[..., ORDERS[0] + 1 - order : ORDERS[0] + 1 - order + count]
        running = (running + values[earlier] * reaches) * _MULTIPLIER
        running ^= running >> np.uint64(32)
        reaches &= continues[earlier]
        if order == 1:
            last_token = running
        elif order in ORDERS:
            yield ORDERS.index(order), _as_keys(running)
    words = _word_hashes(tokens, count, spelling)
    yield ORDERS.index(1), _as_keys(np.where(words != 0, words, last_token))


def _as_keys(hashes: npt.NDArray[np.uint64]) -> Keys:
    return (hashes * _MULTIPLIER >> np.uint64(64 - _HASH_BITS)).view(np.int64) << POSITION_BITS


def build_index(tokens: Marked, count: int, spelling: Spelling, first: int = 0) -> NgramIndex:
    """Of the `count` positions before the last token, which is only a successor."""
    keys = np.empty((len(ORDERS), count), np.int64)
    for row, hashes in ngram_keys(tokens[:-1], count, spelling):
        keys[row] = hashes | np.arange(count)
    keys.sort()
    return NgramIndex(keys, unmarked(tokens[len(tokens) - count :]), first)


def directory_row(keys: Keys) -> npt.NDArray[np.int32]:
    """Where the sorted keys with each value of their top bits begin, and where the last end."""
    bits = max(1, (len(keys) // _KEYS_IN_A_BUCKET).bit_length())
    starts = keys.searchsorted(np.arange(1 << bits) << _HASH_BITS + POSITION_BITS - bits)
    return np.append(starts, len(keys)).astype(np.int32)


def merge_indexes(parts: Sequence[NgramIndex]) -> NgramIndex:
    """One index of the positions of consecutive ones."""
    first = parts[0].first
    keys = np.concatenate([part.keys + (part.first - first) for part in parts], axis=1)
    keys.sort()
    return NgramIndex(keys, np.concatenate([part.successors for part in parts]), first)
