"""How like the present an occurrence is, by the tokens before each.

An equal token counts for more the later it is, whatever lies between, so a match survives a
mismatch. csrc/recall_lookup/nearest.h is the twin of this file.
"""

import numpy as np

from fastweight._recall.ngram_index import Integers, NgramIndex
from fastweight._recall.spelling import TEXT_REACH, LastTokens, unmarked

WEIGHTS = np.array([32, 27, 23, 20, 17, 14, 12, 10, 9, 7, 6, 5, 5, 4, 3, 3])
"""From the last token back. Before these, each token of an unbroken match adds 1."""
OF_A_QUOTATION = int(WEIGHTS[:12].sum())


def latest_first(text: LastTokens) -> Integers:
    """[positions, TEXT_REACH]: the tokens up to each, and -1 before its document."""
    tokens = np.stack([text.back(text.tokens, x).ravel() for x in range(TEXT_REACH)], 1)
    is_opener = tokens < 0
    return np.where(is_opener.cumsum(1) > is_opener, -1, unmarked(tokens))


def likeness(
    index: NgramIndex, places: Integers, seen: Integers, present: Integers, rows: Integers
) -> Integers:
    """Of each place to that row of `present`, by at most its `seen` last tokens."""
    lasts = places + len(index.tokens) - index.size - 1

    def equal(chosen: Integers, steps: Integers) -> Integers:
        at = lasts[chosen, None] - steps
        is_known = (at >= 0) & (steps < seen[chosen, None])
        return is_known & (index.tokens[at.clip(0)] == present[rows[chosen, None], steps])

    total = equal(np.arange(len(places)), np.arange(len(WEIGHTS))) @ WEIGHTS
    (unbroken,) = np.nonzero(total == WEIGHTS.sum())
    total[unbroken] += equal(unbroken, np.arange(len(WEIGHTS), TEXT_REACH)).cumprod(1).sum(1)
    return total
