"""The definition of recall's lookup, one position at a time, with no index but its text."""

import functools
import itertools

import numpy as np

from fastweight._recall.lookup.portable import no_evidence
from fastweight._recall.spec import CORPUS, DOCUMENT, SLOT_SUMMARY, SOURCES, slot_of
from support.context_definitions import Text, text_of, value_of

WEIGHTS = (32, 27, 23, 20, 17, 14, 12, 10, 9, 7, 6, 5, 5, 4, 3, 3)
REACH = 64


def look_up(spec, vocabulary, document, written, corpus, hidden=range(0)):
    """The evidence after the last token of `document`, whose first `written` tokens are indexed.

    The tokens are marked. Each of the corpus's has a successor, except for its last.
    `vocabulary` has each token's bytes.
    """
    evidence = no_evidence(spec)
    candidates, hits, summary, recent = (each.numpy() for each in evidence)
    position, texts = len(document) - 1, (document, corpus)
    start = max(at for at in range(written) if document[at] < 0)
    visible = range(start, written - 1), [at for at in range(len(corpus) - 1) if at not in hidden]

    slots = {}  # Each has its amount, the positions that count, and their closeness.
    for row, context in enumerate(spec.contexts):
        value = _values(context, _Same(vocabulary))
        wanted = value(_last(document, position, context.length))
        near, far = (
            [at for at in among if value(_last(text, at, context.length)) == wanted]
            for text, among in zip(texts, visible, strict=True)
        )
        latest, count = near[::-1][: spec.from_document], min(len(far), spec.from_corpus)
        distances = [(position - at).bit_length() for at in latest]
        spread = [far[i * len(far) // count] for i in range(count)]
        slots[slot_of(row, DOCUMENT)] = np.log(len(near) or 1) / 4, latest, distances
        slots[slot_of(row, CORPUS)] = np.log(len(far) or 1) / 4, spread, None

    first, present = [], _last(document, position, REACH)
    for source in SOURCES if spec.nearest else ():
        text, oldest = texts[source], (start, 0)[source]
        pool = {at for slot, own in slots.items() if slot % 2 == source for at in own[1]}
        ranked = [(_likeness(present, text[max(oldest, at - REACH) : at + 1]), at) for at in pool]
        ranked = sorted(ranked, reverse=True)[: spec.nearest]
        own = [at for _, at in ranked], [likeness // 5 for likeness, _ in ranked]
        slots[slot_of(len(spec.contexts), source)] = max(ranked, default=[0])[0] / 128, *own
        first += [(likeness, _unmarked(text[at + 1])) for likeness, at in ranked]
    first = dict.fromkeys(token for _, token in sorted(first, key=lambda each: -each[0]))
    places = {token: place for place, token in enumerate(list(first)[: spec.places[0]])}

    for slot, (amount, counted, closeness) in slots.items():
        row, source = divmod(slot, len(SOURCES))
        for later, at in enumerate(counted):
            token = _unmarked(texts[source][at + 1])
            if len(places) < (*spec.places, 0)[row]:
                places.setdefault(token, len(places))
            if (place := places.get(token)) is not None:
                candidates[place], hit = token, hits[place, slot]
                if closeness and not hit[0]:
                    hit[2:] = later, closeness[later]
                hit[:2] = hit[0] + 1, len(counted)
        if counted:
            share = hits[:, slot, 0].max() / len(counted)
            summary[SLOT_SUMMARY * slot :][:SLOT_SUMMARY] = 1, amount, share
    stop = len(document) if spec.recent_samples else written
    overall = np.log(stop - start) / 8, bool(visible[CORPUS]), len(places) / spec.candidates, 1
    layout = Text(text_of(present, vocabulary)).layout() if spec.sees_layout else ()
    summary[SLOT_SUMMARY * spec.slots :] = *overall, *layout
    latest_first = document[max(start, position + 1 - spec.history) : stop][::-1]
    listed = list(dict.fromkeys(map(_unmarked, latest_first)))[: spec.recent]
    recent[: len(listed)] = listed
    return evidence


def _unmarked(token):
    return max(token, ~token)


def _last(text, end, length):
    """Its tokens are cut short at the one that opens their document."""
    last = text[max(0, end + 1 - length) : end + 1]
    if min(last) < 0:
        return tuple(last[max(at for at, token in enumerate(last) if token < 0) :])
    return tuple(last)


def _likeness(present, other):
    pairs = zip(present[::-1], other[::-1], strict=False)
    equal = [_unmarked(ours) == _unmarked(theirs) for ours, theirs in pairs]
    unbroken = len(list(itertools.takewhile(bool, equal)))
    return sum(itertools.compress(WEIGHTS, equal)) + max(0, unbroken - len(WEIGHTS))


class _Same:
    """Lets a cache know a long list by its identity."""

    def __init__(self, value):
        self.value = value

    def __hash__(self):
        return id(self.value)

    def __eq__(self, other):
        return self.value is other.value


@functools.lru_cache(32)
def _values(context, vocabulary):
    return functools.lru_cache(1 << 13)(lambda last: value_of(context, last, vocabulary.value))
