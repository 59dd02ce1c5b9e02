"""Remembers the new kinds of line, and finds the one that a line belongs to."""

import dataclasses
from collections import OrderedDict
from collections.abc import Container
from typing import TypeVar

from fastweight._logs.fields import ANY, means_trouble
from fastweight._logs.surprise import Surprise

MOST_KINDS = 10_000
"""Beyond this, the kind that came longest ago is forgotten."""
_FEWEST_SHARED_WORDS = 4
_FLOOD = 20
"""So many kinds that differ in the same one or two words become one."""

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(OrderedDict[Key, Value]):
    def keep(self, key: Key, value: Value) -> Value:
        self[key] = value
        self.move_to_end(key)
        if len(self) > MOST_KINDS:
            self.popitem(last=False)
        return value


@dataclasses.dataclass(slots=True, eq=False)
class NewKind:
    news: tuple[str, ...]
    surprise: Surprise | None = None
    """That of its first line."""
    count: int = 0
    is_told: bool = False
    """Whether it has raised an alarm, or was part of an event that did."""

    @property
    def name(self) -> str:
        return " ".join(self.news)


class NewKinds:
    def __init__(self) -> None:
        self._kinds: Recent[tuple[str, ...], NewKind] = Recent()
        self._latest_with: Recent[str, NewKind] = Recent()
        self._variants: Recent[tuple[str, ...], int] = Recent()

    def find(self, news: tuple[str, ...], normal_words: Container[str]) -> NewKind:
        """Nothing normal shows where a new kind has its names, so its next lines have to."""
        kind = self._kinds.get(news)
        if kind is None:
            may_vary = [_may_be_name(word, normal_words) for word in news]
            kind = self._relative(news, may_vary) or self._flood(news, may_vary) or NewKind(news)
        for word in kind.news:
            self._latest_with.keep(word, kind)
        return self._kinds.keep(kind.news, kind)

    def _relative(self, news: tuple[str, ...], may_vary: list[bool]) -> NewKind | None:
        for kind in dict.fromkeys(filter(None, map(self._latest_with.get, news))):
            if len(kind.news) == len(news):
                others = [at for at, word in enumerate(news) if word != kind.news[at]]
                shared = sum(a == b != ANY for a, b in zip(news, kind.news, strict=True))
                is_alike = shared >= max(_FEWEST_SHARED_WORDS, 2 * len(others))
                if is_alike and all(may_vary[at] or news[at] == ANY for at in others):
                    return kind
        return None

    def _flood(self, news: tuple[str, ...], may_vary: list[bool]) -> NewKind | None:
        is_fresh = [x and news[at] not in self._latest_with for at, x in enumerate(may_vary)]
        if not 1 <= sum(is_fresh) <= 2:
            return None
        outline = tuple(ANY if x else word for word, x in zip(news, is_fresh, strict=True))
        if self._variants.keep(outline, self._variants.get(outline, 0) + 1) < _FLOOD:
            return None
        return self._kinds.get(outline) or NewKind(outline)


def _may_be_name(word: str, normal_words: Container[str]) -> bool:
    is_known = word in normal_words and "/" not in word
    return not (word == ANY or is_known or word.isdigit() or means_trouble(word))
