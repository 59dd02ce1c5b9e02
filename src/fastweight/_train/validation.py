"""The loss on the held-out tokens, measured as `eval` measures it, shared among the processes."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from fastweight._distributed.process_group import ProcessGroup
from fastweight._errors import InputError
from fastweight._inference.scoring.scorer import fastest_pass, score_rows
from fastweight._model.network import Network
from fastweight._order.windows import Ids, Stream
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._train.train_step import finite_or_none

Span = tuple[int, int]
"""Tokens that are read from a fresh state. All but the first are targets."""

# Short documents are joined up to the first length. One past the second is cut, so that a single
# huge document is still shared out. Neither depends on the number of processes.
_SHORTEST_SPAN, _LONGEST_SPAN = 1 << 12, 1 << 17
_ROUND_TOKENS = 1 << 15  # For each row of each process.
_ROWS_ON_A_GPU = 32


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
    usual = min(_SHORTEST_SPAN, _length(spans) / max(1, len(spans)))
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


class PassLimits(NamedTuple):
    """What one pass of the network takes."""

    tokens: int
    rows: int = 1
    is_lockstep: bool = False
    """Whether all processes must make the same number of passes."""


def pass_limits(
    network: Network, training_tokens: int, *, is_batched: bool, is_lockstep: bool
) -> PassLimits:
    """For a network whose training passes have this many tokens."""
    # Without gradients, only one layer's activations are kept at a time.
    fitting = max(4, network.shape.layers // 2) * training_tokens
    # Under FSDP every pass gathers the whole network, so fewer and longer ones are faster.
    fastest = fastest_pass(network.device) * (4 if is_lockstep else 1)
    return PassLimits(min(fitting, fastest), _ROWS_ON_A_GPU if is_batched else 1, is_lockstep)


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
        return _length(self.spans) * (1 if self.corpus is None else 2)

    def measure(self, network: Network, group: ProcessGroup) -> ValidationLoss:
        sums = ValidationSums()
        while (loss := self.result(sums)) is None:
            sums = self.score_round(sums, network, group, PassLimits(fastest_pass(network.device)))
        return loss

    def result(self, sums: ValidationSums) -> ValidationLoss | None:
        """None until all the spans are scored, or one has shown that the loss is not finite."""
        if sums.spans < len(self.spans) and all(map(math.isfinite, sums)):
            return None
        tokens = max(1, sums.tokens)
        alone = None if self.corpus is None else sums.nats_without_corpus / tokens
        return ValidationLoss(sums.nats / tokens, sums.nats / max(1, sums.bytes), alone)

    def score_round(
        self, sums: ValidationSums, network: Network, group: ProcessGroup, passes: PassLimits
    ) -> ValidationSums:
        """Score the next few spans. Between two rounds, a run can save or stop."""
        spans, length = [], 0
        wanted = _ROUND_TOKENS * passes.rows * group.world_size
        for number in range(int(sums.spans), len(self.spans)):
            spans.append(span := self.spans[number])
            length += span[1] - span[0]
            if length >= wanted and len(spans) >= group.world_size:
                break
        shares = [spans[rank :: group.world_size] for rank in range(group.world_size)]
        layouts = [_in_rows(share, passes.rows) for share in shares]
        own = layouts[group.rank]
        alike = layouts if passes.is_lockstep else [own]
        width = max(_length(row) for layout in alike for row in layout)
        block = max(1, passes.tokens // max(map(len, alike)))
        if passes.is_lockstep and (rest := (width - 1) % block) and width:
            width += min(block, 1 << (rest - 1).bit_length()) - rest  # The rest is then one pass.
        rows, is_target = group.on_all_ranks(lambda: self._read(own, width, network))

        def nats(corpus: CorpusIndex | None) -> float:
            if not width:
                return 0.0
            losses = score_rows(network.eval(), rows, block, corpus)
            network.train()
            return float(losses[is_target[:, 1:]].sum(dtype=np.float64))

        both = group.on_all_ranks(lambda: (nats(self.corpus), nats(None) if self.corpus else 0.0))
        size = int(self.byte_lengths[rows[is_target]].sum())
        added = group.all_sum(len(shares[group.rank]), int(is_target.sum()), size, *both)
        return ValidationSums(*map(operator.add, sums, added))

    def _read(
        self, layout: list[list[Span]], width: int, network: Network
    ) -> tuple[Ids, npt.NDArray[np.bool_]]:
        """The rows, padded at their ends, and which of their tokens are targets."""
        rows = np.zeros((len(layout), width), np.int64)
        is_target = np.zeros(rows.shape, bool)
        rows[:, :1] = ~0
        for row, flags, spans in zip(rows, is_target, layout, strict=True):
            if spans:
                ids = np.concatenate([self._marked(span, network) for span in spans])
                row[: len(ids)], flags[: len(ids)] = ids, ids >= 0
        return rows, is_target

    def _marked(self, span: Span, network: Network) -> Ids:
        """With its openers marked, so that spans can be joined and short ones share a pass."""
        ids = self.stream.read(*span)
        is_opener = ids == network.shape.start_token
        is_opener[0] = True
        return np.where(is_opener, ~ids, ids)


def _length(spans: list[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def _in_rows(spans: list[Span], most: int) -> list[list[Span]]:
    """At least one row, and no more than the longest span leaves about equally full."""
    longest = max((stop - start for start, stop in spans), default=1)
    rows = [list[Span]() for _ in range(max(1, min(most, round(_length(spans) / longest))))]
    for span in spans:
        min(rows, key=_length).append(span)
    return rows
