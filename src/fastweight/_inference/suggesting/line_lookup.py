"""The suggestions that need no model: the rest of a line that began in the same way before."""

import bisect
import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator

from fastweight._text.credentials import blank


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
