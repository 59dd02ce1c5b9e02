"""The definition of recall's lookup, one position at a time, with no index but its text."""

import numpy as np

from fastweight._ops.recall_lookup.portable import (
    CANDIDATES,
    FROM_CORPUS,
    FROM_DOCUMENT,
    HISTORY,
    RECENT,
    Evidence,
    no_evidence,
)
from fastweight._tokens.ngram_index import ORDERS


def look_up(
    document: list[int], written: int, corpus: list[int], hidden: range = range(0)
) -> Evidence:
    """The evidence after the last token of `document`, whose first `written` tokens are recalled.

    The tokens are marked. Each of the corpus's has a successor, except for its last.
    """
    evidence = no_evidence()
    candidates, hits, summary, recent = (each.numpy() for each in evidence)
    position, places = len(document) - 1, dict[int, int]()
    start = max(at for at in range(written) if document[at] < 0)
    visible = [at for at in range(len(corpus) - 1) if at not in hidden]
    for row, order in enumerate(ORDERS):
        ngram = _ngram(document, position, order)
        near = [at for at in range(start, written - 1) if _ngram(document, at, order) == ngram]
        far = [at for at in visible if _ngram(corpus, at, order) == ngram]
        count = min(len(far), FROM_CORPUS)
        for slot, text, total, counted in (
            (2 * row, document, len(near), near[::-1][:FROM_DOCUMENT]),
            (2 * row + 1, corpus, len(far), [far[i * len(far) // count] for i in range(count)]),
        ):
            for later, at in enumerate(counted):
                token = _unmarked(text[at + 1])
                if (place := places.setdefault(token, len(places))) < CANDIDATES:
                    candidates[place], hit = token, hits[place, slot]
                    if slot % 2 == 0 and not hit[0]:
                        hit[2:] = later, (position - at).bit_length()
                    hit[:2] = hit[0] + 1, len(counted)
            if total:
                share = hits[:, slot, 0].max() / len(counted)
                summary[3 * slot : 3 * slot + 3] = 1, np.log(total) / 4, share
    filled = min(1, len(places) / CANDIDATES)
    summary[-4:] = np.log(written - start) / 8, bool(visible), filled, 1
    latest_first = document[max(start, position + 1 - HISTORY) : written][::-1]
    listed = list(dict.fromkeys(map(_unmarked, latest_first)))[:RECENT]
    recent[: len(listed)] = listed
    return evidence


def _unmarked(token: int) -> int:
    return max(token, ~token)


def _ngram(text: list[int], end: int, order: int) -> list[int]:
    """It is cut short at the token that opens its document."""
    first = end
    while first > max(0, end + 1 - order) and text[first] >= 0:
        first -= 1
    return [_unmarked(token) for token in text[first : end + 1]]
