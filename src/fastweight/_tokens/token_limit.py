"""Which of the training text is tokenized, when there is a limit on its tokens."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastweight._tokens.spool import Spans, Spool, total_bytes
from fastweight._tokens.tokenizer import Tokenizer

PROBE_BYTES = 128 << 10
# Indexing takes over half as long again. On 100 MB of code, half of a run was worth giving to both.
_SHARE_FOR_ENCODING = 1 / 3
_TICK_ON_WINDOWS = 1 / 64


class Allowance(NamedTuple):
    """Raises a limit as far as time and memory allow, since recall gains from every token."""

    deadline: float
    """By `time.monotonic`."""
    cores: int
    most_tokens: int

    def tokens(self, per_core_second: float) -> int:
        seconds = _SHARE_FOR_ENCODING * (self.deadline - time.monotonic())
        return min(self.most_tokens, round(seconds * self.cores * per_core_second))


class ChosenText(NamedTuple):
    spans: Iterable[Iterable[int]]
    """The text to encode, in order."""
    bytes: int
    """About how much of it will be needed."""
    limit: int | None


def choose_text(
    spool: Spool, train: Spans, tokenizer: Tokenizer, limit: int | None, allowance: Allowance | None
) -> ChosenText:
    size = total_bytes(train)
    if limit is not None and limit < size + len(train):
        # `encode` runs on this thread. A wall clock would count its waits for torch's import.
        probe, began = list(spool.sample(train, PROBE_BYTES)), time.thread_time()
        tokens = sum(len(tokenizer.encode(text)) + 1 for text in probe)
        if allowance is not None:
            seconds = max(time.thread_time() - began, _TICK_ON_WINDOWS)
            limit = max(limit, allowance.tokens(tokens / seconds))
        needed = limit * sum(len(text.encode()) for text in probe) // tokens
        if needed < 0.9 * size:
            excerpts = spool.spread(train, min(max(needed // 64, 4 << 10), 64 << 10))
            return ChosenText(excerpts, needed, limit)
    return ChosenText(map(np.ndarray.tolist, train), size, limit)
