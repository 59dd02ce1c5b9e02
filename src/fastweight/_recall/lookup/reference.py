"""The definition of recall's lookup, one position at a time, with no index but its text."""

import re
from collections.abc import Sequence

import numpy as np

from fastweight._recall.lookup.portable import (
    CANDIDATES,
    FROM_CORPUS,
    FROM_DOCUMENT,
    FROM_NGRAMS,
    HISTORY,
    RECENT,
    Evidence,
    no_evidence,
)
from fastweight._recall.ngram_index import ORDERS


def look_up(
    document: list[int],
    written: int,
    corpus: list[int],
    hidden: range = range(0),
    vocabulary: Sequence[bytes] = (),
) -> Evidence:
    """The evidence after the last token of `document`, whose first `written` tokens are recalled.

    The tokens are marked. Each of the corpus's has a successor, except for its last.
    `vocabulary` has each token's bytes. Without it, no token is part of a word.
    """
    evidence = no_evidence()
    candidates, hits, summary, recent = (each.numpy() for each in evidence)
    position, places = len(document) - 1, dict[int, int]()
    start = max(at for at in range(written) if document[at] < 0)
    visible = [at for at in range(len(corpus) - 1) if at not in hidden]
    for row, order in enumerate(ORDERS):
        ngram = _ngram(document, position, order, vocabulary)
        near = [
            at
            for at in range(start, written - 1)
            if _ngram(document, at, order, vocabulary) == ngram
        ]
        far = [at for at in visible if _ngram(corpus, at, order, vocabulary) == ngram]
        count = min(len(far), FROM_CORPUS)
        for slot, text, total, counted in (
            (2 * row, document, len(near), near[::-1][:FROM_DOCUMENT]),
            (2 * row + 1, corpus, len(far), [far[i * len(far) // count] for i in range(count)]),
        ):
            for later, at in enumerate(counted):
                token = _unmarked(text[at + 1])
                if len(places) < (CANDIDATES if order == 1 else FROM_NGRAMS):
                    places.setdefault(token, len(places))
                if (place := places.get(token)) is not None:
                    candidates[place], hit = token, hits[place, slot]
                    if slot % 2 == 0 and not hit[0]:
                        hit[2:] = later, (position - at).bit_length()
                    hit[:2] = hit[0] + 1, len(counted)
            if total:
                share = hits[:, slot, 0].max() / len(counted)
                summary[3 * slot : 3 * slot + 3] = 1, np.log(total) / 4, share
    filled = len(places) / CANDIDATES
    summary[-4:] = np.log(written - start) / 8, bool(visible), filled, 1
    latest_first = document[max(start, position + 1 - HISTORY) : written][::-1]
    listed = list(dict.fromkeys(map(_unmarked, latest_first)))[:RECENT]
    recent[: len(listed)] = listed
    return evidence


def _unmarked(token: int) -> int:
    return max(token, ~token)


def _ngram(text: list[int], end: int, order: int, vocabulary: Sequence[bytes]) -> list[int] | bytes:
    """It is cut short at the token that opens its document. A word replaces a 1-gram."""
    first = end
    while first > max(0, end + 1 - (ORDERS[0] if order == 1 else order)) and text[first] >= 0:
        first -= 1
    tokens = text[first : end + 1]
    if order == 1 and vocabulary:
        spelled = b"".join((token >= 0 and vocabulary[token]) or b" " for token in tokens)
        if word := re.split(rb"\W", spelled)[-1]:
            return word
    return [_unmarked(token) for token in tokens[-order:]]
