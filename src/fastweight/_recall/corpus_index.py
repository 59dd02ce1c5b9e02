"""The index of a corpus, which knows its documents by the hashes of their texts."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from fastweight._errors import InputError
from fastweight._recall.indexing import build_index, splice
from fastweight._recall.ngram_index import NgramIndex, as_ring
from fastweight._recall.spec import RecallSpec
from fastweight._recall.spelling import Spelling

SOURCE = np.dtype([("key", "<u8"), ("span", "<i8", 2)])
"""A file or a record: the `content_key` of its text, and its positions in the index."""


@dataclasses.dataclass(frozen=True, eq=False)
class CorpusIndex:
    """It never changes, so whoever is reading it can go on while a changed one is made."""

    ngrams: NgramIndex
    spec: RecallSpec
    sources: npt.NDArray[Any] = dataclasses.field(default_factory=lambda: np.empty(0, SOURCE))
    """In the order of their keys."""

    @classmethod
    def empty(cls, spec: RecallSpec, spelling: Spelling) -> "CorpusIndex":
        return cls(build_index(np.array([-1], np.int32), spec, spelling), spec)

    def __deepcopy__(self, memo: object) -> "CorpusIndex":
        return self

    def span_of(self, key: int) -> tuple[int, int]:
        """The positions of the source with this hash, which are none if it is not in the corpus."""
        place = self.sources["key"].searchsorted(np.uint64(key))
        if place == len(self.sources) or self.sources["key"][place] != key:
            return 0, 0
        start, stop = self.sources["span"][place].tolist()
        return start, stop

    def changed(
        self,
        spelling: Spelling,
        start_token: int,
        added: Mapping[int, npt.ArrayLike],
        removed: Collection[int] = (),
    ) -> "CorpusIndex":
        """A copy in memory. `added` has each new document's ids by its key, and they come last.

        One that has an old key replaces that source. It takes one pass however many change.
        """
        goes = np.isin(self.sources["key"], np.array([*added, *removed], np.uint64))
        gaps, kept = np.sort(self.sources["span"][goes], 0), self.sources[~goes]
        closed = np.append(0, np.diff(gaps).cumsum())
        kept["span"] -= closed[gaps[:, 0].searchsorted(kept["span"][:, :1])]
        documents = [np.append(start_token, ids) for ids in added.values()]
        edges = np.cumsum([self.ngrams.size - closed[-1], *map(len, documents)])
        if edges[-1] > self.spec.most_indexed:
            raise InputError(f"The corpus index has room for {self.spec.most_indexed:,} tokens.")
        new = np.empty(len(added), SOURCE)
        new["key"], new["span"] = list(added), np.c_[edges[:-1], edges[1:]]
        ring = as_ring(np.concatenate([np.empty(0, np.int64), *documents]), start_token)
        ngrams = splice(self.ngrams, build_index(ring, self.spec, spelling), gaps)
        sources = np.concatenate([kept, new])
        return CorpusIndex(ngrams, self.spec, sources[sources["key"].argsort()])
