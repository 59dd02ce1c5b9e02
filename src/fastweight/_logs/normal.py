"""The kinds of line that are normal, and what is new about any other.

A line is normal if every two neighbouring words in it were neighbours in a normal line, but for
names in places that vary, and if its codes are known. Whole lines would not do as kinds: a log
never shows every host with every thread and every message.
"""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastweight._logs.fields import ANY, EDGE, Fields, Shape, means_trouble
from fastweight._logs.places import (
    LONGEST_NAME,
    Place,
    Tally,
    code_places,
    may_be_one_name,
    place_of,
    varying_places,
)

_HOST = re.compile(r"[a-z-]+(?:\.[a-z-]+)+")
_CACHED_SHAPES = 1 << 11


class Verdict(NamedTuple):
    words: tuple[str, ...]
    """With ANY for each name."""
    kind: str
    news: tuple[str, ...]
    """Empty for a normal line. Otherwise the new words and codes, with their neighbours."""


class Normal:
    def __init__(self, tallies: Sequence[Tally]) -> None:
        shapes = sum((tally.shapes for tally in tallies), Counter[Shape]())
        self.is_empty = not shapes
        self.has_json = any(tally.has_json for tally in tallies)
        self.vocabulary = {word for shape in shapes for word in shape.words}
        self._neighbours = {pair for shape in shapes for pair in _neighbours(shape)}
        self._around_names, names = varying_places(shapes)
        self._names = {name for name in names if not means_trouble(name)}
        self.usual_name = min(self._names, default="0")
        self._values: defaultdict[Place, Counter[str]] = defaultdict(Counter)
        for tally in tallies:
            for (*words, between), seen in tally.values.items():
                before, word = (ANY if word in self._names else word for word in words)
                self._values[place_of(before, word, between)].update(seen)
        self._codes = code_places(self._values, shapes)
        self._judge_words = functools.lru_cache(_CACHED_SHAPES)(self._judge_words)  # type: ignore[method-assign]

    def judge(self, fields: Fields) -> Verdict:
        words, kind, news = verdict = self._judge_words(fields.shape)
        if news:
            return verdict
        for index, between, value in fields.values:
            place = place_of(words[index - 1], words[index], between)
            if (codes := self._codes.get(place)) and value not in codes:
                news += (*filter(None, place[:2]), *[ANY] * between, value)
        return Verdict(words, kind, news)

    def usual_value(self, words: tuple[str, ...], index: int, between: int) -> str:
        seen = self._values.get(place_of(words[index - 1], words[index], between))
        return seen.most_common(1)[0][0] if seen else "0"

    def _judge_words(self, shape: Shape) -> Verdict:
        is_known = [pair in self._neighbours for pair in _neighbours(shape)]
        words = [ANY if word in self._names else word for word in shape.words]
        for start, stop in itertools.chain.from_iterable(
            ((start, stop) for stop in range(start, min(start + LONGEST_NAME + 1, len(words))))
            for start in range(1, len(words))
        ):
            if not all(is_known[start - 1 : stop]) and self._is_name(shape.words, start, stop):
                is_known[start - 1 : stop] = [True] * (stop - start + 1)
                words[start:stop] = [ANY] * (stop - start)
        is_news = [not (a and b) for a, b in itertools.pairwise([True, *is_known, True])]
        kind = " ".join(_spelled(words, shape.has_values, [True] * len(words)))
        news = _spelled(words, shape.has_values, is_news) if any(is_news) else ()
        return Verdict(tuple(words), kind, news)

    def _is_name(self, words: tuple[str, ...], start: int, stop: int) -> bool:
        """An empty one is a value, such as a user with a digit."""
        before, name, after = words[start - 1], words[start:stop], words[stop]
        if (before, after) not in self._around_names:
            has_held_values = (before, True, after) in self._neighbours
            is_host = has_held_values and len(name) == 1 and _HOST.fullmatch(name[0]) is not None
            return is_host and not means_trouble(name[0])
        if any(map(means_trouble, name)):
            return False
        # In "bob never logged in", the name is known and the rest is news.
        return may_be_one_name(name) or (after != EDGE and self.vocabulary.isdisjoint(name))


def _neighbours(shape: Shape) -> list[tuple[str, bool, str]]:
    return list(zip(shape.words, shape.has_values, shape.words[1:], strict=False))


def _spelled(
    words: Sequence[str], has_values: Sequence[bool], is_shown: Sequence[bool]
) -> tuple[str, ...]:
    """One ANY stands for each run of values, names and hidden words that lies between the rest."""
    parts = []
    for word, has_value, shown in zip(words, has_values, is_shown, strict=True):
        parts += [word if shown else ANY] * (word != EDGE) + [ANY] * has_value
    parts = [x for part, run in itertools.groupby(parts) for x in ([ANY] if part == ANY else run)]
    return tuple(parts[parts[:1] == [ANY] : len(parts) - (parts[-1:] == [ANY])]) or (ANY,)
