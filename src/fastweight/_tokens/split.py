"""Holds out validation text, by a rule that looks at each document's own content."""

import numpy as np

from fastweight._tokens.spool import Spans, Spool, Texts, span_sizes

VAL_SHARE = 0.05
VAL_CAP_BYTES = 512 << 10
LARGE_DOCUMENT_BYTES = 256 << 10
SPLITTABLE_BYTES = 1 << 10
LEAST_EXCERPT_BYTES, MOST_EXCERPTS = 4 << 10, 16
# Among few documents, chance can hold out far too little or too much.
# An older run that has lost its shards needs its own split again, so the bounds go by version.
SHARE_BOUNDS = {1: (0.005, 0.25), 2: (0.025, 0.125), 3: (0.025, 0.125)}


def split(spool: Spool, texts: Texts, reading: int) -> tuple[Spans, Spans]:
    """Return the training and the validation text. Copies of a document share their fate."""
    sizes = span_sizes(texts.spans)
    keys, first, group, copies = np.unique(
        texts.keys, return_index=True, return_inverse=True, return_counts=True
    )
    held = _bytes_to_hold_out(keys, sizes[first], copies, *SHARE_BOUNDS[reading])[group]

    train, val = [texts.spans[held == 0]], [texts.spans[held >= sizes]]
    for index in np.flatnonzero((held > 0) & (held < sizes)):
        start, stop = texts.spans[index].tolist()
        edges = np.array([start, *_cuts(spool, start, stop, int(held[index])), stop])
        pieces = np.column_stack([edges[:-1], edges[1:]])
        train.append(pieces[0::2])
        val.append(pieces[1::2])
    return _in_order(train), _in_order(val)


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
    """How much of each distinct document, in the order of their keys."""
    total = int((sizes * copies).sum())
    room = VAL_CAP_BYTES // 2 // copies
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
