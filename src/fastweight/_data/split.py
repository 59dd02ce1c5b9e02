"""Holds out validation text, by a rule that looks at each document's own content."""

import numpy as np

from fastweight._data.spool import Spans, Spool, Texts, span_sizes

VAL_SHARE = 0.05
VAL_CAP_BYTES = 512 << 10
LARGE_DOCUMENT_BYTES = 256 << 10
SPLITTABLE_BYTES = 1 << 10
# Among few documents, chance can hold out far too little or too much.
LEAST_SHARE, MOST_SHARE = 0.005, 0.25


def split(spool: Spool, texts: Texts) -> tuple[Spans, Spans]:
    """Return the training and the validation text. Copies of a document share their fate."""
    sizes = span_sizes(texts.spans)
    keys, first, group, copies = np.unique(
        texts.keys, return_index=True, return_inverse=True, return_counts=True
    )
    held = _bytes_to_hold_out(keys, sizes[first], copies)[group]

    starts, stops = texts.spans.T
    cuts = stops - held
    for index in np.flatnonzero((held > 0) & (held < sizes)):
        # Moving back to a line's start must not much more than double a short tail.
        floor = max(starts[index], cuts[index] - held[index] - 3)
        cuts[index] = spool.cut_before(int(cuts[index]), int(floor))
    train, val = np.column_stack([starts, cuts]), np.column_stack([cuts, stops])
    return train[starts < cuts], val[cuts < stops]


def _bytes_to_hold_out(keys: np.ndarray, sizes: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """How much of the end of each distinct document, in the order of their keys."""
    total = int((sizes * copies).sum())
    room = VAL_CAP_BYTES // 2 // copies
    tails = np.minimum(np.ceil(sizes * VAL_SHARE).astype(np.int64), room)
    wholes = np.where((keys < int(VAL_SHARE * 2**64)) & (sizes <= room), sizes, 0)
    least, most = min(LEAST_SHARE * total, VAL_CAP_BYTES / 4), MOST_SHARE * total
    for large in (LARGE_DOCUMENT_BYTES, SPLITTABLE_BYTES):
        held = np.where(sizes > large, tails, wholes)
        if least <= (held * copies).sum() <= most:
            held[np.cumsum(held * copies) > VAL_CAP_BYTES] = 0
            return held
    # A handful of short documents: take whole ones if they are a small enough part, or else tails.
    weights = sizes * copies
    held = np.where(np.cumsum(weights) - weights < VAL_SHARE * total, sizes, 0)
    return held if (held * copies).sum() <= min(most, VAL_CAP_BYTES) else np.maximum(tails, 1)
