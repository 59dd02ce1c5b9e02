"""The definition of recall's lookup, one position at a time.

A *slot* is an order of n-gram together with a source: the document, or the corpus.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._tokens.ngram_index import ORDERS, Marked, NgramIndex, ngram_keys, unmarked

# csrc/common/recall.h repeats these. Trained weights depend on every one of them.
SLOTS = 2 * len(ORDERS)
CANDIDATES = 16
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


def look_up(query: Query) -> Evidence:
    rows, length, _ = query.bounds.shape
    evidence = no_evidence(rows, length)
    candidates, hits, summary, recent = (each.numpy() for each in evidence)
    keys = dict(ngram_keys(query.tokens, length))
    for at in np.ndindex(rows, length):
        position, start, stop, *hidden = query.bounds[at].tolist()
        places: dict[int, int] = {}
        for row in range(len(ORDERS)):
            key = int(keys[row][at])
            for slot, (total, counted) in (
                (2 * row, _in_document(query.document, row, key, start, stop)),
                (2 * row + 1, _in_corpus(query.corpus, row, key, *hidden)),
            ):
                for later, (token, found_at) in enumerate(counted):
                    if (place := places.setdefault(token, len(places))) < CANDIDATES:
                        candidates[at][place], hit = token, hits[at][place, slot]
                        if slot % 2 == 0 and not hit[0]:
                            hit[2:] = later, (position - found_at).bit_length()
                        hit[:2] = hit[0] + 1, len(counted)
                if total:
                    share = hits[at][:, slot, 0].max() / len(counted)
                    summary[at][3 * slot : 3 * slot + 3] = 1, np.log(total) / 4, share
        sees_corpus = query.corpus is not None and hidden[1] - hidden[0] < query.corpus.stop
        filled = min(1, len(places) / CANDIDATES)
        summary[at][-4:] = np.log1p(stop - start) / 8, sees_corpus, filled, 1
        end = query.tokens.shape[1] - length + at[1] + 1
        listed = _recent(query.tokens[at[0], :end], position, start, stop)
        recent[at][: len(listed)] = listed
    return evidence


Occurrences = tuple[int, list[tuple[int, int]]]
"""How many there are, and the successor and the position of those that are counted."""


def _span(index: NgramIndex, row: int, key: int, start: int, stop: int) -> Iterator[int]:
    """Where the occurrences between two positions start and stop in the index."""
    size = len(index.successors)
    places = [key + min(max(position - index.first, 0), size) for position in (start, stop)]
    return iter(index.keys[row].searchsorted(places).tolist())


def _in_document(
    indexes: Sequence[NgramIndex], row: int, key: int, start: int, stop: int
) -> Occurrences:
    """The latest are counted, the latest first."""
    total, counted = 0, []
    for index in reversed(indexes):
        low, high = _span(index, row, key, start, stop)
        total += high - low
        places = (index.keys[row, max(low, high - FROM_DOCUMENT) : high][::-1] - key).tolist()
        counted += [(int(index.successors[place]), index.first + place) for place in places]
    return total, counted[:FROM_DOCUMENT]


def _in_corpus(index: NgramIndex | None, row: int, key: int, start: int, stop: int) -> Occurrences:
    """Those counted are spread evenly over the corpus."""
    if index is None:
        return 0, []
    low, high = _span(index, row, key, 0, index.stop)
    hidden_low, hidden_high = _span(index, row, key, start, stop)
    total = high - low - (hidden_high - hidden_low)
    count = min(total, FROM_CORPUS)
    entries = low + np.arange(count) * total // max(count, 1)
    entries += (entries >= hidden_low) * (hidden_high - hidden_low)
    return total, [
        (token, 0) for token in index.successors[index.keys[row, entries] - key].tolist()
    ]


def _recent(tokens: Marked, position: int, start: int, stop: int) -> list[int]:
    """`tokens` ends with the one at `position`. The one at `stop` is the last that was written."""
    latest_first = tokens[::-1][position - stop : min(position - start + 1, HISTORY)]
    return list(dict.fromkeys(unmarked(latest_first).tolist()))[:RECENT]
