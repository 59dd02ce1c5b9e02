"""Looking up generated tokens. They are never indexed, for a model that quoted them would loop."""

import operator
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.lookup import Query, bind_look_up, no_evidence
from fastweight._recall.ngram_index import NgramIndex
from fastweight._recall.spec import SOURCES


class RecallCursor:
    def __init__(
        self,
        prompts: Sequence[tuple[DocumentMemory, npt.NDArray[np.int64]]],
        corpus: NgramIndex | None,
    ) -> None:
        """Each row has a memory, and the tokens of its prompt that are still to be written."""
        self.evidence = no_evidence(prompts[0][0].spec, len(prompts), 1)
        """For the tokens that were last given. Its tensors are filled in place."""
        self._rows, self._step = [], np.array([1, 0, prompts[0][0].spec.recent_samples, 0, 0])
        for row, (memory, pending) in enumerate(prompts):
            tokens = pending.astype(np.int32)
            query = memory.write(tokens).ahead(tokens[-1:], 1, corpus)
            evidence = self.evidence.map(operator.itemgetter(slice(row, row + 1)))
            self._rows.append((query.tokens[0], query.bounds[0, 0], bind_look_up(query, evidence)))

    def advance(self, tokens: Sequence[int]) -> None:
        for token, (context, bounds, look_up) in zip(tokens, self._rows, strict=True):
            context[:-1], context[-1] = context[1:], token
            bounds[:] += self._step
            look_up()


class BranchingCursor:
    """For the branches of a search, each of which goes on from one of those before."""

    def __init__(self, query: Query) -> None:
        """The query has a row for each branch, and is changed in place."""
        self._contexts, self._bounds = query.tokens, query.bounds
        self.evidence = no_evidence(query.spec, len(query.tokens), 1)
        self._look_up = bind_look_up(query, self.evidence)

    def advance(self, tokens: Sequence[int], parents: Sequence[int]) -> None:
        contexts = self._contexts[: len(tokens)]
        contexts[:, :-1], contexts[:, -1] = self._contexts[list(parents), 1:], tokens
        self._bounds[..., [0, 2]] += 1
        self._look_up()

    def likeliest(self, most: int) -> list[int]:
        """For one row: each time, the candidate that most often followed the first context."""
        candidates, tokens = self.evidence.candidates.numpy()[0, 0], list[int]()
        counts = self.evidence.hits.numpy()[0, 0, :, : len(SOURCES), 0]
        self._look_up()
        while len(tokens) < most and counts.any():
            tokens.append(int(candidates[counts.sum(1).argmax()]))
            self.advance(tokens[-1:], [0])
        return tokens
