"""Answers with a folder's small model when that is sure, and otherwise with its base."""

import dataclasses
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fastweight._inference.suggesting.choice import Suggestion
    from fastweight._inference.suggesting.suggester import Place
    from fastweight._workspace.tree_recall import TreeRecall

SURE = 0.9
"""On cyclopts, that is at a quarter of the cursors, and costs 2% of what the base would save."""
_MOST_UNREAD = 192
"""Tokens that a request may wait for the base to read."""


class Cursor(NamedTuple):
    prefix: str
    suffix: str
    path: str | None = None
    stops: Sequence[str] = ()


class Advisor:
    def __init__(self) -> None:
        self.larger: TreeRecall | None = None
        """The model on a base, once there is one."""
        self._shown: tuple[Cursor, object, Suggestion] | None = None
        self._changed = threading.Condition()
        self._to_read: tuple[str, ...] = ()
        self._requests, self._is_closed = 0, False

    def use(self, base: "TreeRecall") -> None:
        with self._changed:
            self.larger, self._shown = None if self._is_closed else base, None
            self._changed.notify()

    def expect(self, *prefixes: str) -> None:
        """Have the base read up to these cursors, in this order, while no request is waiting."""
        with self._changed:
            self._to_read = prefixes
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self.larger, self._is_closed = None, True
            self._changed.notify()

    def suggest(
        self,
        small: "TreeRecall",
        cursor: Cursor,
        min_confidence: float | None,
        max_tokens: int = sys.maxsize,
        count: int = 1,
        place: "Place | None" = None,
    ) -> Generator[None, None, list["Suggestion"]]:
        """`place` is what the small model has read at the cursor, if it already has."""
        base, limits = self.larger, (min_confidence, max_tokens, count)
        if base and count == 1 and (rest := self._rest_of_the_last(cursor, limits)):
            self.expect(cursor.prefix)
            return [rest]
        self._count_request(1)
        try:
            found = yield from small.suggester.search(place or small.read(*cursor), *limits)
            if base and found[0].confidence < SURE:
                own = base.read(*cursor)
                if own.scorer.network.unread(own.scorer.state) <= _MOST_UNREAD:
                    found = yield from base.suggester.search(own, *limits)
            self._shown = cursor, limits, found[0]
            return found
        finally:
            self.expect(cursor.prefix)
            self._count_request(-1)

    def _rest_of_the_last(self, cursor: Cursor, limits: object) -> "Suggestion | None":
        """For somebody who types what was suggested. Its confidence can only have grown."""
        if (last := self._shown) is None or (last[0][1:], last[1]) != (cursor[1:], limits):
            return None
        (before, *_), _, shown = last
        typed = cursor.prefix[len(before) :]
        is_along = typed and cursor.prefix.startswith(before) and shown.text.startswith(typed)
        if not is_along or "\n" in typed or not shown.text[len(typed) :].strip():
            return None
        return dataclasses.replace(shown, text=shown.text[len(typed) :])

    def _count_request(self, change: int) -> None:
        with self._changed:
            self._requests += change
            self._changed.notify()

    def read_ahead(self) -> None:
        """The work of a thread of its own, until it is closed."""
        reader, texts, steps = None, None, list[Iterator[bool]]()
        while True:
            with self._changed:
                while not (
                    self.larger and not self._requests and (steps or self._to_read != texts)
                ):
                    if self._is_closed:
                        return
                    self._changed.wait()
                base, is_new, texts = self.larger, self._to_read != texts, self._to_read
            if reader is None or reader[0] is not base.memory:
                reader = base.memory, base.new_suggester()  # One cannot serve two threads.
            if is_new:
                steps = list(map(reader[1].read_ahead, texts))
            elif not next(steps[0], False):
                del steps[0]
