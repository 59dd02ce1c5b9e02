"""The kinds of line that are normal, and what is new about any other.

A line is normal if every two neighbouring words in it were neighbours in a normal line, but for
names in places that vary, and if its codes are known. Whole lines would not do as kinds: a log
never shows every host with every thread and every message.
"""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastweight._logs.fields import ANY, EDGE, Fields, Shape, means_trouble
from fastweight._logs.places import (
    BEFORE_CODE,
    LONGEST_NAME,
    Place,
    Tally,
    code_places,
    may_be_one_name,
    place_of,
    varying_places,
)

_HOST = re.compile(r"[a-z]+(?:[.-][a-z]+)+")
_CACHED_SHAPES, _LONGEST_CACHED, _MOST_WORDS_OF_A_KIND = 1 << 11, 128, 48
_BEFORE_STATUS = ("returned", "responded", "HTTP")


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
        self.vocabulary = {word for shape in shapes for word in shape.words}
        self._neighbours = {pair for shape in shapes for pair in _neighbours(shape)}
        self._after_names, names = varying_places(shapes)
        self._names = {name for name in names if not means_trouble(name)}
        self.usual_name = min(self._names, default="0")
        self._values: defaultdict[Place, Counter[str]] = defaultdict(Counter)
        for tally in tallies:
            for (*words, between), seen in tally.values.items():
                before, word = (ANY if word in self._names else word for word in words)
                self._values[place_of(before, word, between)].update(seen)
        self._codes = code_places(self._values, shapes)
        self._before_codes = {place.word for place in self._codes}
        self._judge_usual_words = functools.lru_cache(_CACHED_SHAPES)(self._judge_words)

    def judge(self, fields: Fields) -> Verdict:
        is_usual = len(fields.shape.words) <= _LONGEST_CACHED
        verdict = (self._judge_usual_words if is_usual else self._judge_words)(fields.shape)
        words, news = verdict.words, list[str]()
        for index, between, value in fields.values:
            word = words[index]
            if verdict.news:
                if len(value) <= 3 and not between and word in verdict.news and _names_code(word):
                    news.append(value)  # A 500 is another incident than a 404.
            elif word in self._before_codes or word[:1] == "/":
                place = place_of(words[index - 1], word, between)
                if (codes := self._codes.get(place)) and value not in codes:
                    news += (*filter(None, place[:2]), value)
        return (
            verdict._replace(news=(*verdict.news, *news[:_MOST_WORDS_OF_A_KIND]))
            if news
            else verdict
        )

    def usual_value(self, words: tuple[str, ...], index: int, between: int) -> str:
        seen = self._values.get(place_of(words[index - 1], words[index], between))
        return seen.most_common(1)[0][0] if seen else "0"

    def _judge_words(self, shape: Shape) -> Verdict:
        is_known = [pair in self._neighbours for pair in _neighbours(shape)]
        words = [ANY if word in self._names else word for word in shape.words]
        for start, stop in self._possible_names(shape.words) if False in is_known else ():
            if False in is_known[start - 1 : stop]:
                is_known[start - 1 : stop] = [True] * (stop - start + 1)
                words[start:stop] = [ANY] * (stop - start)
        is_news = [not (a and b) for a, b in itertools.pairwise([True, *is_known, True])]
        is_new = any(is_news)
        parts = _spelled(words, shape.has_values, is_news if is_new else [True] * len(words))
        parts = parts[:_MOST_WORDS_OF_A_KIND]
        return Verdict(tuple(words), " ".join(parts), parts if is_new else ())

    def _possible_names(self, words: tuple[str, ...]) -> Iterator[tuple[int, int]]:
        """An empty one is a value, such as a user with a digit."""
        for start, (before, first) in enumerate(itertools.pairwise(words), 1):
            is_host = not first.isalpha() and _HOST.fullmatch(first) and not means_trouble(first)
            if is_host and (before, True, words[start + 1]) in self._neighbours:
                yield start, start + 1  # It stands where an address did.
            if followers := self._after_names.get(before):
                for stop, after in enumerate(words[start : start + LONGEST_NAME + 1], start):
                    if after in followers and self._is_name(words[start:stop], after):
                        yield start, stop

    def _is_name(self, name: tuple[str, ...], after: str) -> bool:
        if any(map(means_trouble, name)):
            return False
        # In "bob never logged in", the name is known and the rest is news.
        return may_be_one_name(name) or (after != EDGE and self.vocabulary.isdisjoint(name))


def _names_code(word: str) -> bool:
    return word in _BEFORE_STATUS or BEFORE_CODE.search(word) is not None


def _neighbours(shape: Shape) -> list[tuple[str, bool, str]]:
    return list(zip(shape.words, shape.has_values, shape.words[1:], strict=False))


def _spelled(
    words: Sequence[str], has_values: Sequence[bool], is_shown: Sequence[bool]
) -> tuple[str, ...]:
    """One ANY stands for each run of values, names and hidden words that lies between the rest."""
    parts = [ANY]
    for word, has_value, shown in zip(words, has_values, is_shown, strict=True):
        is_plain = shown and word not in (ANY, EDGE)
        if is_plain:
            parts.append(word)
        if (has_value or not is_plain) and parts[-1] != ANY:
            parts.append(ANY)
    return tuple(parts[1:-1]) or (ANY,)
