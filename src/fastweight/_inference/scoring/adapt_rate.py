"""Choosing how fast to learn while reading."""

import functools
import math

from fastweight._inference.scoring.scorer import NotFiniteError, Scorer
from fastweight._inference.scoring.spans import Span, score_spans
from fastweight._model.network import Network
from fastweight._progress import Progress
from fastweight._recall.corpus_index import CorpusIndex

DEFAULT_RATE = 8e-4
TRIAL_TOKENS = 1 << 12
"""How much validation text each candidate reads."""
_MOST_DOUBLINGS = 6


def choose_rate(
    network: Network, corpus: CorpusIndex | None, validation: list[Span], progress: Progress
) -> float:
    """Halve or double the default for as long as that lowers the loss."""
    with progress.task("Choosing the rate", None) as update:

        @functools.cache
        def loss(doublings: int) -> float:
            rate = DEFAULT_RATE * 2.0**doublings
            update(0, f"trying {rate:g}")
            try:
                scored = score_spans([validation], Scorer(network, rate, corpus=corpus))
                return sum(float(part.losses.sum()) for part in scored)
            except NotFiniteError:
                return math.inf

        best = 0
        direction = -1 if loss(-1) <= loss(0) else 1
        while abs(best) < _MOST_DOUBLINGS and loss(best + direction) <= loss(best):
            best += direction
    return DEFAULT_RATE * 2.0**best
