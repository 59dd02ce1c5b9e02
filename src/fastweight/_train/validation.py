"""The loss on the held-out tokens, measured as `eval` measures it, shared among the processes."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastweight._distributed.process_group import ProcessGroup
from fastweight._errors import InputError
from fastweight._inference.scoring.scorer import NotFiniteError, Scorer
from fastweight._model.network import Network
from fastweight._order.windows import Ids, Stream
from fastweight._tokens.corpus_index import CorpusIndex
from fastweight._train.train_step import finite_or_none

Span = tuple[int, int]
"""Tokens that are read from a fresh state. All but the first are targets."""

# Short documents are joined up to the first length. One past the second is cut, so that a single
# huge document is still shared out. Neither depends on the number of processes.
_SHORTEST_SPAN, _LONGEST_SPAN = 1 << 12, 1 << 17
_ROUND_TOKENS = 1 << 15  # For each process.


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
    return _evenly(list(blocks(0, length, max(2, window))), count)


def sample_spans(spans: list[Span], tokens: int) -> list[Span]:
    """The starts of spans from across the text, which make up about this many tokens."""
    usual = min(_SHORTEST_SPAN, sum(stop - start for start, stop in spans) / max(1, len(spans)))
    chosen = _evenly(spans, math.ceil(tokens / max(1, usual)))
    return [(start, min(stop, start + max(2, tokens // len(chosen)))) for start, stop in chosen]


def _evenly(spans: list[Span], count: int) -> list[Span]:
    count = min(count, len(spans))
    return [spans[(2 * number + 1) * len(spans) // (2 * count)] for number in range(count)]


class ValidationSums(NamedTuple):
    """How far an evaluation has come. It can be saved, and taken up by any number of processes."""

    spans: float = 0
    tokens: float = 0
    bytes: float = 0
    nats: float = 0
    nats_without_corpus: float = 0


class ValidationLoss(NamedTuple):
    loss: float
    """In nats per token."""
    per_byte: float
    without_corpus: float | None = None
    """What `loss` becomes when the model is shared, if it recalls its corpus here."""

    def as_metrics(self) -> dict[str, float | None]:
        fields = {"val_loss": self.loss, "val_bits_per_byte": self.per_byte / math.log(2)}
        if self.without_corpus is not None:
            fields["val_loss_without_corpus"] = self.without_corpus
        return {name: finite_or_none(value) for name, value in fields.items()}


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

    def measure(self, network: Network, group: ProcessGroup) -> ValidationLoss:
        sums = ValidationSums()
        while (loss := self.result(sums)) is None:
            sums = self.score_round(sums, network, group)
        return loss

    def result(self, sums: ValidationSums) -> ValidationLoss | None:
        """None until all the spans are scored, or one has shown that the loss is not finite."""
        if sums.spans < len(self.spans) and all(map(math.isfinite, sums)):
            return None
        tokens = max(1, sums.tokens)
        alone = None if self.corpus is None else sums.nats_without_corpus / tokens
        return ValidationLoss(sums.nats / tokens, sums.nats / max(1, sums.bytes), alone)

    def score_round(
        self,
        sums: ValidationSums,
        network: Network,
        group: ProcessGroup,
        at_once: int | None = None,
    ) -> ValidationSums:
        """Score the next few spans. Between two rounds, a run can save or stop."""
        spans, length = [], 0
        for number in range(int(sums.spans), len(self.spans)):
            spans.append(span := self.spans[number])
            length += span[1] - span[0]
            if length >= _ROUND_TOKENS * group.world_size and len(spans) >= group.world_size:
                break
        own = spans[group.rank :: group.world_size]
        added = group.all_sum(*group.on_all_ranks(lambda: self._score(own, network, at_once)))
        return ValidationSums(*map(operator.add, sums, added))

    def _score(self, spans: list[Span], network: Network, at_once: int | None) -> ValidationSums:
        if not spans:
            return ValidationSums()
        row = np.concatenate([self._marked(span, network) for span in spans])
        is_target = row >= 0

        def nats(corpus: CorpusIndex | None) -> float:
            try:
                losses = Scorer(network.eval(), at_once=at_once, corpus=corpus).read(row).losses
            except NotFiniteError:
                return math.nan
            finally:
                network.train()
            return float(losses[is_target].sum(dtype=np.float64))

        size = int(self.byte_lengths[row[is_target]].sum())
        both = nats(self.corpus), 0.0 if self.corpus is None else nats(None)
        return ValidationSums(len(spans), int(is_target.sum()), size, *both)

    def _marked(self, span: Span, network: Network) -> Ids:
        """With its openers marked, so that spans can be joined and short ones share a pass."""
        ids = self.stream.read(*span)
        is_opener = ids == network.shape.start_token
        is_opener[0] = True
        return np.where(is_opener, ~ids, ids)
