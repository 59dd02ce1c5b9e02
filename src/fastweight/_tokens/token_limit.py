"""How many training tokens a timed run keeps, and which text they come from."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastweight._startup import wait_for_torch
from fastweight._tokens.spool import Spans, Spool, total_bytes
from fastweight._tokens.tokenizer import Tokenizer

PROBE_BYTES = 128 << 10
# The library holds tens of bytes for each byte that it encodes, so the trial repeats a part.
_PART_BYTES, _SHARE_FOR_THE_TRIAL, _LONGEST_TRIAL_SECONDS = 1 << 18, 0.04, 1
_SECONDS_WORTH_A_WAIT = 2


class Allowance(NamedTuple):
    """Raises a limit as far as time and memory allow, since recall gains from every token."""

    seconds: float
    """Of the whole run."""
    deadline: float
    """By `time.monotonic`."""
    share: float
    """Of the time until then, for encoding."""
    most_tokens: int

    def raised(self, limit: int, spool: Spool, train: Spans, tokenizer: Tokenizer) -> int:
        """A trial by the wall clock counts the cores, and whatever else keeps them busy."""
        likely_tokens = total_bytes(train) / 2
        if limit >= min(self.most_tokens, likely_tokens) or self._encoding_seconds() <= 0:
            return limit
        if self._encoding_seconds() > _SECONDS_WORTH_A_WAIT:
            wait_for_torch()  # Beside its import, the trial would find under half of the speed.
        seconds = min(_LONGEST_TRIAL_SECONDS, _SHARE_FOR_THE_TRIAL * self._encoding_seconds())
        part = [each for text in spool.sample(train, _PART_BYTES) for each in tokenizer.split(text)]
        began, tokens, took = time.perf_counter(), 0, 0.0
        while not tokens or took < seconds:
            tokens += 1 + sum(map(len, tokenizer.encode_segments(part)))
            took = time.perf_counter() - began
        return max(limit, min(self.most_tokens, round(tokens / took * self._encoding_seconds())))

    def _encoding_seconds(self) -> float:
        return self.share * (self.deadline - time.monotonic())


def training_spans(
    spool: Spool, train: Spans, tokenizer: Tokenizer, limit: int | None
) -> tuple[Iterable[Iterable[int]], int]:
    """The text to encode, in order, and about how many of its bytes will be needed."""
    size = total_bytes(train)
    if limit is not None and limit < size + len(train):
        probe = list(spool.sample(train, PROBE_BYTES))
        tokens = sum(len(tokenizer.encode(text)) + 1 for text in probe)
        needed = limit * sum(len(text.encode()) for text in probe) // tokens
        if needed < 0.9 * size:
            return spool.spread(train, min(max(needed // 64, 4 << 10), 64 << 10)), needed
    return map(np.ndarray.tolist, train), size
