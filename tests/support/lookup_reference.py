"""The definition of recall's lookup, one position at a time, with no index but its text."""

from collections.abc import Sequence

import numpy as np

from fastweight._recall.contexts import Context
from fastweight._recall.lookup.portable import Evidence, no_evidence
from fastweight._recall.spec import (
    CORPUS,
    DOCUMENT,
    OVERALL_SUMMARY,
    SLOT_SUMMARY,
    RecallSpec,
    slot_of,
)


def look_up(
    spec: RecallSpec,
    vocabulary: Sequence[bytes],
    document: list[int],
    written: int,
    corpus: list[int],
    hidden: range = range(0),
) -> Evidence:
    """The evidence after the last token of `document`, whose first `written` tokens are recalled.

    The tokens are marked. Each of the corpus's has a successor, except for its last.
    `vocabulary` has each token's bytes.
    """
    evidence = no_evidence(spec)
    candidates, hits, summary, recent = (each.numpy() for each in evidence)
    position, places = len(document) - 1, dict[int, int]()
    start = max(at for at in range(written) if document[at] < 0)
    visible = [at for at in range(len(corpus) - 1) if at not in hidden]
    for row, context in enumerate(spec.contexts):
        wanted = _value(context, document, position, vocabulary)
        near, far = (
            [at for at in among if _value(context, text, at, vocabulary) == wanted]
            for text, among in ((document, range(start, written - 1)), (corpus, visible))
        )
        count = min(len(far), spec.from_corpus)
        for source, text, total, counted in (
            (DOCUMENT, document, len(near), near[::-1][: spec.from_document]),
            (CORPUS, corpus, len(far), [far[i * len(far) // count] for i in range(count)]),
        ):
            slot = slot_of(row, source)
            for later, at in enumerate(counted):
                token = _unmarked(text[at + 1])
                if len(places) < spec.places[row]:
                    places.setdefault(token, len(places))
                if (place := places.get(token)) is not None:
                    candidates[place], hit = token, hits[place, slot]
                    if source == DOCUMENT and not hit[0]:
                        hit[2:] = later, (position - at).bit_length()
                    hit[:2] = hit[0] + 1, len(counted)
            if total:
                share = hits[:, slot, 0].max() / len(counted)
                summary[SLOT_SUMMARY * slot :][:SLOT_SUMMARY] = 1, np.log(total) / 4, share
    filled = len(places) / spec.candidates
    summary[-OVERALL_SUMMARY:] = np.log(written - start) / 8, bool(visible), filled, 1
    latest_first = document[max(start, position + 1 - spec.history) : written][::-1]
    listed = list(dict.fromkeys(map(_unmarked, latest_first)))[: spec.recent]
    recent[: len(listed)] = listed
    return evidence


def _unmarked(token: int) -> int:
    return max(token, ~token)


def _value(context: Context, text: list[int], end: int, vocabulary: Sequence[bytes]) -> object:
    """Its tokens are cut short at the one that opens their document."""
    first = end
    while first > max(0, end + 1 - context.length) and text[first] >= 0:
        first -= 1
    return context.value(text[first : end + 1], vocabulary)
