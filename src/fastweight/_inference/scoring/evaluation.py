"""Adding up losses, and saying what is amiss with the text that they are of."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import numpy as np

from fastweight._errors import InputError
from fastweight._inference.scoring.spans import Scored
from fastweight._progress import Progress, log
from fastweight._tokens.tokenizer import Tokenizer

NO_TEXT = (
    "There is no text to score. Give files that hold some (for an Axiom model, at least two "
    "tokens), and check --include and --exclude."
)
_FEWEST_TOKENS_OF_A_COPY, _MOST_NOTICES = 200, 3


class NoTextError(InputError):
    """The input holds nothing to score."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How well a model predicted some text. Only what was scored is counted."""

    documents: int = 0
    tokens: int = 0
    bytes: int = 0
    nats: float = 0.0

    @property
    def loss(self) -> float:
        """Nats per token."""
        return self.nats / max(self.tokens, 1)

    @property
    def nats_per_byte(self) -> float:
        return self.nats / max(self.bytes, 1)

    @property
    def bits_per_byte(self) -> float:
        return self.nats_per_byte / math.log(2)


def add_span(total: Evaluation, part: Scored, tokenizer: Tokenizer) -> Evaluation:
    span, losses = part.span, part.losses
    scored = span.ids[len(span.ids) - len(losses) :]
    return Evaluation(
        documents=total.documents + span.ends_document,
        tokens=total.tokens + len(scored),
        bytes=total.bytes + int(tokenizer.byte_lengths[scored].sum()),
        nats=total.nats + float(losses.sum(dtype=np.float64)),
    )


def add_up(scored: Iterable[Scored], tokenizer: Tokenizer) -> Evaluation:
    total = Evaluation()
    for part in scored:
        total = add_span(total, part, tokenizer)
    return total


def watched(scored: Iterable[Scored], progress: Progress) -> Iterator[Scored]:
    """Pass the spans on, showing progress and refusing an input with nothing to score."""
    tokens, nats = 0, 0.0
    with progress.task("Scoring", None) as update:
        for part in scored:
            if len(losses := part.losses):
                tokens, nats = tokens + len(losses), nats + float(losses.sum())
                update(tokens, f"{tokens:,} tokens, loss {nats / tokens:.3f} nats/token")
            yield part
    if not tokens:
        raise NoTextError(NO_TEXT)


def noting_near_copies(scored: Iterable[Scored]) -> Iterator[Scored]:
    """Pass the spans on. A document counts if more than half of it matches the corpus at length."""
    tokens = quoted = copies = 0
    for part in scored:
        tokens, quoted = tokens + len(part.losses), quoted + part.quoted
        if part.span.ends_document:
            if tokens >= _FEWEST_TOKENS_OF_A_COPY and 2 * quoted > tokens:
                copies += 1
                if copies <= _MOST_NOTICES:
                    log.info(
                        f"{quoted / tokens:.0%} of {part.span.name} matches the corpus at length, "
                        "which lowers its loss. --recall document leaves the corpus out."
                    )
            tokens = quoted = 0
        yield part
    if copies > _MOST_NOTICES:
        log.info("In all, %d documents mostly match the corpus.", copies)
