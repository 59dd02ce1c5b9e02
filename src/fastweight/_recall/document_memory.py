"""What recall keeps of the text that has been read."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from fastweight._recall.indexing import build_index, splice
from fastweight._recall.lookup import Evidence, Query, look_up
from fastweight._recall.ngram_index import NgramIndex
from fastweight._recall.spec import RecallSpec
from fastweight._recall.spelling import Marked, Spelling

CAPACITY = 1 << 20
"""At least this many of a document's latest tokens are recalled."""
# The oldest tokens drop out this many at a time, which is also the most that one merge copies.
_PART = 1 << 18
_SIZE_RATIO = 4


def earliest_recalled(positions: npt.ArrayLike) -> npt.NDArray[np.int64]:
    return np.maximum(0, np.subtract(positions, CAPACITY) // _PART * _PART)


class Aside(NamedTuple):
    """Text that recall reaches though the network has not read it, such as that below a cursor."""

    ngrams: NgramIndex
    last_tokens: Marked


@dataclasses.dataclass(frozen=True)
class DocumentMemory:
    """It never changes. Writing gives a new one that shares its indexes, so a fork costs nothing.

    Positions count from the start of the first document, and run on through the later ones.
    """

    spec: RecallSpec
    spelling: Spelling
    indexes: tuple[NgramIndex, ...] = ()
    """From the oldest and largest to the latest and smallest."""
    history: Marked = dataclasses.field(default_factory=lambda: np.empty(0, np.int32))
    """The last tokens whose successors are known."""
    start: int = 0
    """Of the current document."""
    stop: int = 0
    asides: tuple[NgramIndex, ...] = ()
    """They lie just before the document, and are seen as a part of it."""

    def __deepcopy__(self, memo: object) -> "DocumentMemory":
        return self

    def read(
        self,
        tokens: Marked,
        count: int,
        corpus: NgramIndex | None,
        hidden: npt.ArrayLike = (0, 0),
    ) -> tuple[Evidence, "DocumentMemory"]:
        """The evidence [1, count, ...] after each of the first `count` tokens, and `write(tokens)`.

        `hidden` is the span of the corpus that they may not see, or one span for each.
        """
        after, positions = self._append(tokens), self.stop + np.arange(count)
        starts = np.maximum.accumulate(np.where(tokens[:count] < 0, positions, self.start))
        bounds = np.empty((1, count, 5), np.int64)
        bounds[..., 0] = bounds[..., 2] = positions
        bounds[..., 1], bounds[..., 3:] = np.maximum(starts, earliest_recalled(positions)), hidden
        context = np.concatenate([self.history, tokens[:count]])
        return look_up(after._query(context, bounds, corpus)), after._compact()

    def ahead(self, tokens: Marked, count: int, corpus: NgramIndex | None) -> Query:
        """The query for the last `count` of some tokens that follow, and are not written."""
        bounds = np.zeros((1, count, 5), np.int64)
        bounds[..., 0] = self.stop + np.arange(len(tokens) - count, len(tokens))
        has_opened = np.logical_or.accumulate(tokens < 0)[-count:]
        bounds[..., 1], bounds[..., 2] = np.where(has_opened, self.stop, self.earliest), self.stop
        if self.spec.recent_samples:
            bounds[..., 2] = bounds[..., 0]
        padding = np.full(self.spec.history, -1, np.int32)
        context = np.concatenate([padding, self.history, tokens])
        return self._query(context[1 - self.spec.history - count :], bounds, corpus)

    def branches(
        self, rows: Marked, count: int, corpus: NgramIndex | None, hidden: tuple[int, int]
    ) -> Query:
        """`ahead` for several rows of tokens, which count as recent ones as they do in training."""
        queries = [self.ahead(tokens, count, corpus) for tokens in rows]
        contexts = np.concatenate([each.tokens for each in queries])
        bounds = np.concatenate([each.bounds for each in queries])
        bounds[..., 2], bounds[..., 3:] = bounds[..., 0], hidden
        return queries[0]._replace(tokens=contexts, bounds=bounds)

    def _query(
        self, context: Marked, bounds: npt.NDArray[np.int64], corpus: NgramIndex | None
    ) -> Query:
        if self.asides:
            bounds[..., 1] = self.asides[0].first
        document = (*self.asides, *self.indexes)
        return Query(context[None], bounds, document, corpus, self.spec, self.spelling)

    def index_aside(self, tokens: Marked) -> Aside:
        index = build_index(tokens, self.spec, self.spelling)
        return Aside(index, tokens[1:][-self.spec.history :])

    def with_asides(self, asides: Sequence[Aside]) -> "DocumentMemory":
        """For a memory of one document. The last of them counts as the latest."""
        indexes, history = list[NgramIndex](), self.history
        first = min([self.earliest, *(index.first for index in self.indexes)])
        for index, last_tokens in reversed(asides):
            first -= index.size
            indexes.insert(0, index._replace(first=first))
            history = np.concatenate([last_tokens, history])[-self.spec.history :]
        return dataclasses.replace(self, asides=tuple(indexes), history=history)

    def write(self, tokens: Marked) -> "DocumentMemory":
        """The last token is only a successor, so the next tokens must begin with it again."""
        return self._append(tokens)._compact()

    def _append(self, tokens: Marked) -> "DocumentMemory":
        if (count := len(tokens) - 1) < 1:
            return self
        joined, openers = np.concatenate([self.history, tokens]), np.flatnonzero(tokens[:-1] < 0)
        index = build_index(joined, self.spec, self.spelling, self.stop, len(self.history))
        return dataclasses.replace(
            self,
            indexes=(*self.indexes, index),
            history=joined[:-1][-self.spec.history :].copy(),
            start=self.stop + int(openers[-1]) if len(openers) else self.start,
            stop=self.stop + count,
        )

    @property
    def earliest(self) -> int:
        return max(self.start, int(earliest_recalled(self.stop)))

    def text(self) -> tuple[Marked, int]:
        """The tokens from which `with_text` makes it again, and the position of the first."""
        first = max(self.start + 1, self.earliest - self.spec.reach)
        parts = [index.successors[max(0, first - 1 - index.first) :] for index in self.indexes]
        return np.concatenate([np.empty(0, np.int32), *parts]), first

    def with_text(self, tokens: Marked, first: int, start_token: int) -> "DocumentMemory":
        """If the document's start has dropped out, the opener stands where no lookup reaches."""
        tokens = np.insert(tokens, 0, ~start_token)
        memory = DocumentMemory(self.spec, self.spelling, start=first - 1, stop=first - 1)
        for start in range(0, len(tokens), _PART):
            memory = memory.write(tokens[start : start + _PART + 1])
        return memory

    def _compact(self) -> "DocumentMemory":
        """Keeps the indexes few, while each token is copied only a few times."""
        # `text` needs the oldest contexts.
        needed = max(self.start, self.earliest - self.spec.reach - 1)
        indexes = [index for index in self.indexes if index.stop > needed]
        while len(indexes) > 1:
            older, newer = (index.size for index in indexes[-2:])
            if older > _SIZE_RATIO * newer or older + newer > _PART:
                break
            indexes[-2:] = [splice(indexes[-2], indexes[-1])]
        return dataclasses.replace(self, indexes=tuple(indexes))
