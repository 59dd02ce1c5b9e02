"""Looking up generated tokens, which are never written: a model that recalled them would loop."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from fastweight._model.recall.document_memory import DocumentMemory
from fastweight._ops.recall_lookup import HISTORY, Query, bind_look_up, no_evidence
from fastweight._tokens.ngram_index import NgramIndex


class RecallCursor:
    def __init__(
        self,
        prompts: Sequence[tuple[DocumentMemory, npt.NDArray[np.int64]]],
        corpus: NgramIndex | None,
    ) -> None:
        """Each row has a memory, and the tokens of its prompt that are still to be written."""
        self.evidence = no_evidence(len(prompts), 1)
        """For the tokens that were last given. Its tensors are filled in place."""
        self._tokens = np.full((len(prompts), HISTORY), -1, np.int32)
        self._bounds = np.zeros((len(prompts), 1, 5), np.int64)
        self._look_ups = []
        for row, (memory, pending) in enumerate(prompts):
            memory, own = memory.write(pending.astype(np.int32)), slice(row, row + 1)
            known = np.append(memory.history, pending[-1:])[-HISTORY:]
            self._tokens[row, -len(known) :] = known
            self._bounds[row, 0, :3] = memory.stop, memory.earliest, memory.stop
            query = Query(self._tokens[own], self._bounds[own], memory.indexes, corpus)
            evidence = self.evidence.map(lambda each: each[own])  # noqa: B023 (called at once)
            self._look_ups.append(bind_look_up(query, evidence))

    def advance(self, tokens: Sequence[int]) -> None:
        self._tokens[:, :-1] = self._tokens[:, 1:]
        self._tokens[:, -1] = tokens
        self._bounds[:, 0, 0] += 1
        for look_up in self._look_ups:
            look_up()
