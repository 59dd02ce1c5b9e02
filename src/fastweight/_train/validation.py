"""The loss on the held-out tokens, measured as `eval` measures it, shared among the processes."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastweight._distributed.process_group import ProcessGroup
from fastweight._errors import InputError
from fastweight._inference.scoring.scorer import NotFiniteError, Scorer
from fastweight._model.network import Network
from fastweight._order.windows import Ids, Stream
from fastweight._tokens.corpus_index import CorpusIndex

Span = tuple[int, int]
"""Tokens that are read from a fresh state. All but the first are targets."""

# Short documents are joined up to the first length. One past the second is cut, so that a single
# huge document is still shared out. Neither depends on the number of processes.
_SHORTEST_SPAN, _LONGEST_SPAN = 1 << 12, 1 << 17


def blocks(start: int, stop: int, size: int) -> Iterator[Span]:
    """Spans of `size` that overlap by one token, so that each target is in exactly one."""
    return ((first, min(first + size, stop)) for first in range(start, stop - 1, size - 1))


def _document_edges(stream: Stream, start_token: int) -> list[int]:
    starts = (
        first + np.flatnonzero(stream.read(first, first + _LONGEST_SPAN) == start_token)
        for first in range(0, len(stream), _LONGEST_SPAN)
    )
    return [*np.concatenate(list(starts)).tolist(), len(stream)]


def document_spans(stream: Stream, network: Network) -> list[Span]:
    edges = _document_edges(stream, network.shape.start_token)
    conventions = network.conventions
    if conventions.start_token is None or conventions.block_limit is not None:
        skipped, limit = conventions.start_token is None, conventions.block_limit or _LONGEST_SPAN
        documents = itertools.pairwise(edges)
        return [span for a, b in documents for span in blocks(a + skipped, b, limit)]
    cuts = [0]
    for edge in edges:
        if edge - cuts[-1] >= _SHORTEST_SPAN or edge == edges[-1]:
            cuts.append(edge)
    return [span for a, b in itertools.pairwise(cuts) for span in blocks(a, b, _LONGEST_SPAN)]


def spread_windows(length: int, window: int, count: int) -> list[Span]:
    """At most `count` windows from across a stream."""
    spans = list(blocks(0, length, max(2, window)))
    count = min(count, len(spans))
    return [spans[(2 * number + 1) * len(spans) // (2 * count)] for number in range(count)]


class ValidationLoss(NamedTuple):
    loss: float
    """In nats per token."""
    per_byte: float
    without_corpus: float | None = None
    """What `loss` becomes when the model is shared, if it recalls its corpus here."""


@dataclasses.dataclass(frozen=True)
class Validation:
    stream: Stream
    spans: list[Span]
    byte_lengths: Ids
    corpus: CorpusIndex | None = None

    def __post_init__(self) -> None:
        if not self.spans:
            raise InputError("The validation text is too short to score. Give more text.")

    @property
    def tokens_read(self) -> int:
        return sum(stop - start for start, stop in self.spans) * (1 if self.corpus is None else 2)

    def measure_both(self, network: Network, group: ProcessGroup, at_once: int) -> ValidationLoss:
        loss = ValidationLoss(*self.measure(network, group, at_once))
        if self.corpus is None:
            return loss
        alone = dataclasses.replace(self, corpus=None)
        return loss._replace(without_corpus=alone.measure(network, group, at_once)[0])

    def measure(
        self, network: Network, group: ProcessGroup, at_once: int | None = None
    ) -> tuple[float, float]:
        """Nats per token and nats per byte."""
        scorer = Scorer(network.eval(), at_once=at_once, corpus=self.corpus)
        nats, tokens, size = 0.0, 0, 0
        for row in self._rows(self.spans[group.rank :: group.world_size], network):
            is_target = row >= 0
            tokens += int(is_target.sum())
            size += int(self.byte_lengths[row[is_target]].sum())
            try:
                nats += float(scorer.read(row).losses[is_target].sum(dtype=np.float64))
            except NotFiniteError:
                nats = math.nan
                break
        network.train()
        total, all_tokens, all_bytes = group.all_sum(nats, tokens, size)
        return total / max(1, all_tokens), total / max(1, all_bytes)

    def _rows(self, spans: list[Span], network: Network) -> Iterator[Ids]:
        """The spans with their openers marked, joined so that short ones share a pass."""
        parts, length = [], 0
        for span in spans:
            ids = self.stream.read(*span)
            is_opener = ids == network.shape.start_token
            is_opener[0] = True
            parts.append(np.where(is_opener, ~ids, ids))
            length += len(ids)
            if length >= _LONGEST_SPAN or span == spans[-1]:
                yield np.concatenate(parts)
                parts, length = [], 0
