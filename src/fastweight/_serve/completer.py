"""Continuing the prompts of requests, without reading again what an earlier one began with."""

import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence

import numpy as np
from torch import Tensor

from fastweight._inference.generation.continuation import Continuation, Step, decode, split_prompt
from fastweight._inference.generation.memory import Memory, continue_reading
from fastweight._inference.generation.sampling import Sampling
from fastweight._inference.generation.token_healing import Cut, TokenHealer
from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.scoring.token_rows import Ids
from fastweight._inference.suggesting.choice import Suggestion
from fastweight._inference.suggesting.suggester import Place, Suggester
from fastweight._recall.document_memory import Aside
from fastweight._serve import limits
from fastweight._serve.limits import RequestError
from fastweight._tokens.prefix_cache import PrefixCache

# The blocks are those in which `generate` reads a prompt on a CPU, so both round alike.
_SNAPSHOTS, _SHORTEST_BLOCK, _LONGEST_BLOCK = 192, 32, 1024
_KEPT_SEGMENTS = 256
_SCORED_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Prompt:
    sure: list[int]
    """The tokens to read, which begin with those of the context's last word."""
    cuts: list[Cut]
    asides: list[Aside]
    tokens: int
    """How many the request gave, asides included."""


class Completer:
    """All that it keeps is looked up by the very text that it came from."""

    def __init__(
        self, memory: Memory, healer: TokenHealer | None, min_confidence: float | None = None
    ) -> None:
        """Every prompt follows `memory`."""
        self._suggester, self._min_confidence = Suggester(memory, healer), min_confidence
        self.tokenizer, self._healer = memory._stored.tokenizer, healer
        self._start, self._tail = memory._scorer.fork(), memory._tail
        self._tail_ids = self.tokenizer.encode(self._tail)
        continue_reading(self._start, [])
        self._snapshots = PrefixCache[Scorer](_SNAPSHOTS, _SHORTEST_BLOCK, _LONGEST_BLOCK)
        self._encode_segment = functools.lru_cache(_KEPT_SEGMENTS)(self._encode_new_segment)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for segment in self.tokenizer.segments([text]):
            ids += self._encode_segment(segment)
            check_length(len(ids) - len(self._tail_ids))
        return ids

    def _encode_new_segment(self, segment: str) -> list[int]:
        return self.tokenizer.encode_segments([segment])[0]

    def check_ids(self, ids: list[int], field: str) -> None:
        check_length(len(ids))
        if ids and max(ids) >= (size := self.tokenizer.vocab_size):
            raise RequestError(f"There is no token {max(ids)}: the model has {size}.", field=field)

    def prepare(self, prompt: str | list[int], suffix: str = "", extra: str = "") -> Prompt:
        """`suffix` and `extra` are for recall alone. Ids are read as they are."""
        if isinstance(prompt, str):
            ids = self.encode(self._tail + prompt)
            sure, cuts = split_prompt(ids, self._healer)
            count = max(0, len(ids) - len(self._tail_ids))
        else:
            self.check_ids(prompt, "prompt")
            sure, cuts, count = self._tail_ids + self._without_start(prompt), [], len(prompt)
        asides = self._suggester.asides(extra, suffix)
        return Prompt(sure, cuts, asides, count + sum(each.ngrams.stop for each in asides))

    def _without_start(self, ids: list[int]) -> list[int]:
        """lm-eval opens a text with the start token, as we do ourselves."""
        start = self._start.network.conventions.start_token
        return ids[1:] if ids and ids[0] == start else ids

    def read(self, prompt: Prompt) -> Generator[None, None, tuple[Scorer, int]]:
        """Gives a scorer after the prompt's sure tokens, and how many were not read again."""
        walk = self._snapshots.walk(np.array(prompt.sure, np.int64), self._start, _extended)
        cached, snapshot = next(walk)
        length = cached
        for length, snapshot in walk:  # noqa: B007 (the last of them are used)
            yield
        scorer = snapshot.fork()
        # Only now, so that the snapshots still serve when the text around the cursor has changed.
        if scorer.document is not None:
            scorer.document = scorer.document.with_asides(prompt.asides)
        continue_reading(scorer, prompt.sure[length:])
        return scorer, cached

    def score(self, ids: list[int]) -> Generator[tuple[list[int], Tensor | None], None, Scorer]:
        """Yields parts of the ids with their log-probabilities [ids, vocab], if they have any."""
        scorer = _extended(self._start, np.array(self._tail_ids, np.int64))
        if ids and not len(scorer.pending):
            continue_reading(scorer, ids[:1])
            rest = ids[1:]
        else:
            rest = self._without_start(ids)
        if len(rest) < len(ids):
            yield ids[:1], None
        for start in range(0, len(rest), _SCORED_AT_ONCE):
            part = rest[start : start + _SCORED_AT_ONCE]
            yield part, scorer.read_with_log_probs(part)
        return scorer

    def complete(
        self, scorer: Scorer, prompt: Prompt, settings: Sampling, index: int
    ) -> Iterator[Step]:
        """What `generate` draws for the prompt at `index` of a list."""
        scorer, row = scorer.fork(), Continuation(self.tokenizer, settings, index)
        try:
            yield from row.begin(scorer, prompt.cuts)
            yield from (step for _, step in decode([scorer], [row]))
        except FloatingPointError as error:
            raise scorer.overflow() from error

    def place(self, prefix: str, suffix: str, extra: str, stops: Sequence[str]) -> Place:
        return self._suggester.read(prefix, suffix, extra, stops)

    def suggest(
        self, place: Place, max_tokens: int, count: int
    ) -> Generator[None, None, list[Suggestion]]:
        return self._suggester.search(place, self._min_confidence, max_tokens, count)


def check_length(tokens: int) -> None:
    if tokens > limits.PROMPT_TOKENS:
        raise RequestError(
            f"The request has more than {limits.PROMPT_TOKENS:,} tokens to read or echo. Send less."
        )


def _extended(scorer: Scorer, ids: Ids) -> Scorer:
    scorer = scorer.fork()
    continue_reading(scorer, ids.tolist())
    return scorer
