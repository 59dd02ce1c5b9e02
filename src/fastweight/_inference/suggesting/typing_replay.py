"""Replays the typing of finished files, and counts what suggestions would have done for it.

The line lookup gives those that need no model: the rest of a line that began alike before.
"""

import bisect
import collections
import contextlib
import dataclasses
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fastweight._text.credentials import blank

CURSORS = 2000
CHARACTERS_OF_A_FILE = 24_000
_LINES_BELOW, _SHORTEST_LINE, _MOST_IN_A_LINE = 64, 4, 3


class Cursor(NamedTuple):
    document: int
    prefix: str
    hidden: str
    """The rest of the line."""
    suffix: str


def draw_cursors(texts: Sequence[str], count: int = CURSORS) -> list[Cursor]:
    """Every third stands just after the indentation. The same texts give the same cursors."""
    documents, rng = [text.split("\n") for text in texts], random.Random(0)
    rows = [
        (document, row)
        for document, lines in enumerate(documents)
        for row, end in enumerate(itertools.accumulate(len(line) + 1 for line in lines))
        if end <= CHARACTERS_OF_A_FILE and len("".join(lines[row].split())) >= _SHORTEST_LINE
    ]
    rng.shuffle(rows)
    cursors = []
    for number, (document, row) in enumerate((rows * _MOST_IN_A_LINE)[:count]):
        lines = documents[document]
        line = lines[row].rstrip()
        indent = len(line) - len(line.lstrip())
        column = rng.randrange(indent + 1, len(line)) if number % 3 else indent
        prefix = "\n".join([*lines[:row], line[:column]])
        suffix = "\n".join(["", *lines[row + 1 :][:_LINES_BELOW]])
        cursors.append(Cursor(document, prefix, line[column:], suffix))
    return sorted(cursors, key=lambda cursor: (cursor.document, len(cursor.prefix)))


@dataclasses.dataclass(frozen=True)
class TypingFigures:
    shown: float
    """The share of cursors that get a suggestion."""
    right: float
    """The share of those that are a beginning of the rest of the line, or all of it."""
    saved: float
    """The characters of the right ones, as a share of all that were hidden."""
    exact: float
    """The share of cursors whose suggestion is all the rest of the line."""


def judge(cursors: Sequence[Cursor], suggestions: Sequence[str]) -> TypingFigures:
    """Only the first line of a suggestion counts."""
    lines = (text.partition("\n")[0].rstrip() for text in suggestions)
    shown = [(line, cursor.hidden) for line, cursor in zip(lines, cursors, strict=True) if line]
    right = [line for line, hidden in shown if hidden.startswith(line)]
    return TypingFigures(
        shown=len(shown) / len(cursors),
        right=len(right) / max(1, len(shown)),
        saved=sum(map(len, right)) / sum(len(cursor.hidden) for cursor in cursors),
        exact=sum(line == hidden for line, hidden in shown) / len(cursors),
    )


def _lines(text: str) -> list[str]:
    """Without their indentation, and without the blank ones."""
    return [line for line in map(str.strip, text.split("\n")) if line]


class LineLookup:
    def __init__(self, corpus: Iterable[str]) -> None:
        self._documents = list(corpus)
        self._counts = collections.Counter[str]()
        self._followers = collections.defaultdict[str, collections.Counter[str]](
            collections.Counter
        )
        for lines in map(_lines, self._documents):
            self._count(lines, 1)
        self._sorted = sorted(self._counts)

    @contextlib.contextmanager
    def without(self, beginning: str) -> Iterator[None]:
        """Hide the documents that begin with this text, with or without its secrets."""
        forms = (beginning, blank(beginning))
        copies = [_lines(text) for text in self._documents if text.startswith(forms)]
        for lines in copies:
            self._count(lines, -1)
        yield
        for lines in copies:
            self._count(lines, 1)

    def _count(self, lines: list[str], change: int) -> None:
        for line in lines:
            self._counts[line] += change
        for line, follower in itertools.pairwise(lines):
            self._followers[line][follower] += change

    def suggest(self, prefix: str) -> str:
        text, _, typed = prefix.rpartition("\n")
        typed = typed.lstrip()
        lines = self._candidates(_lines(text), typed)
        return next((x[len(typed) :] for x in lines if x.startswith(typed) and x != typed), "")

    def _candidates(self, above: list[str], typed: str) -> Iterator[str]:
        """What followed the previous line, here and then in the corpus; and then any line."""
        if above:
            yield from (b for a, b in reversed(list(itertools.pairwise(above))) if a == above[-1])
            yield from (line for line, count in self._followers[above[-1]].most_common() if count)
        if typed:
            yield from reversed(above)
            first = bisect.bisect_left(self._sorted, typed)
            stop = bisect.bisect_right(self._sorted, typed, key=lambda line: line[: len(typed)])
            present = (line for line in self._sorted[first:stop] if self._counts[line])
            yield from sorted(present, key=lambda line: -self._counts[line])
