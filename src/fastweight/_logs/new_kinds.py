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
"""So many kinds that differ in the same one or two words, or only after a start, become one."""
_BEFORE_A_STATE = {"is", "are", "was", "now", "became", "state", "status"}

_Position = tuple[int, int, str]
"""How many words a kind has, the index of one, and that word."""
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
        self._first_with: Recent[_Position, NewKind] = Recent()
        self._variants: Recent[tuple[str, ...], int] = Recent()

    def find(self, news: tuple[str, ...], normal_words: Container[str]) -> NewKind:
        """Nothing normal shows where a new kind has its names, so its next lines have to."""
        kind = (
            self._kinds.get(news)
            or self._relative(news, normal_words)
            or self._flood(news, normal_words)
            or NewKind(news)
        )
        if kind.news not in self._kinds:
            for position in _positions(kind.news):
                self._first_with.keep(position, self._first_with.get(position, kind))
        return self._kinds.keep(kind.news, kind)

    def _relative(self, news: tuple[str, ...], normal_words: Container[str]) -> NewKind | None:
        for kind in dict.fromkeys(filter(None, map(self._first_with.get, _positions(news)))):
            others = [at for at, word in enumerate(news) if word != kind.news[at]]
            shared = sum(a == b != ANY for a, b in zip(news, kind.news, strict=True))
            if shared >= max(_FEWEST_SHARED_WORDS, 2 * len(others)) and all(
                news[at - 1] not in _BEFORE_A_STATE
                and (news[at] == ANY or _may_be_name(news[at], normal_words))
                for at in others
            ):
                return kind
        return None

    def _flood(self, news: tuple[str, ...], normal_words: Container[str]) -> NewKind | None:
        unseen = (position[2] for position in _positions(news) if position not in self._first_with)
        fresh = {word for word in unseen if word.isdigit() or _may_be_name(word, normal_words)}
        outlines = []
        plain = [at for at, word in enumerate(news) if word != ANY]
        if len(plain) > _FEWEST_SHARED_WORDS:
            outlines.append((*news[: plain[_FEWEST_SHARED_WORDS - 1] + 1], ANY))
        if 1 <= len(fresh) <= 2:
            outlines.append(tuple(ANY if word in fresh else word for word in news))
        for outline in dict.fromkeys(outlines):
            if self._variants.keep(outline, self._variants.get(outline, 0) + 1) >= _FLOOD:
                return self._kinds.get(outline) or NewKind(outline)
        return None


def _positions(news: tuple[str, ...]) -> list[_Position]:
    return [(len(news), index, word) for index, word in enumerate(news)]


def _may_be_name(word: str, normal_words: Container[str]) -> bool:
    is_known = word in normal_words and "/" not in word
    return not (word == ANY or is_known or word.isdigit() or means_trouble(word))
