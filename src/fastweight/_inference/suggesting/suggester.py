"""From the text around a cursor to the suggestions for it."""

import dataclasses
import functools
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastweight._config import check_confidence
from fastweight._inference.generation.continuation import split_prompt
from fastweight._inference.generation.memory import Memory, continue_reading
from fastweight._inference.generation.token_healing import Cut, TokenHealer, common_beginning
from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.scoring.token_rows import Ids
from fastweight._inference.suggesting.beam_search import BeamSearch, Budget, Forecast
from fastweight._inference.suggesting.choice import (
    LEAST_FOR_MORE_LINES,
    Suggestion,
    choose,
    odds_of_copies,
)
from fastweight._inference.suggesting.gap import Gap
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._recall.document_memory import Aside

MOST_CHARACTERS = 1 << 18
"""Of each of the text above the cursor, the text below it, and other files."""
MOST_TOKENS = 128
_LONGEST_LINE, _LEFT_PENDING = 2048, 32
_TOKENS_FORESEEN, _READ_IN_A_STEP = 64, 24
_KEPT_PARAGRAPHS, _KEPT_TEXTS = 2048, 16
_WIDEST_BEAM, _NARROWEST_BEAM, _PARAMETERS_IN_A_ROUND = 8, 2, 200_000_000
_LEAST_BRANCH, _COPIES = 0.03, 8
# The line below is weak evidence, since those between may be still to be written. A
# well-read network allows for that by itself.
_RIVALS, _TOKENS_BELOW, _TRUST_IN_THE_LINE_BELOW = 4, 8, 0.3


class Recalled(NamedTuple):
    """What a suggestion draws on, besides the text around its cursor."""

    corpus: CorpusIndex | None
    hidden: tuple[int, int] = (0, 0)
    """The span of the corpus that holds a copy of that text."""
    has_name: Callable[[str], bool] | None = None
    """If it is given, no other name is offered, unless that text has it."""


class _Above(NamedTuple):
    scorer: Scorer
    tail: str
    """The end of the text, still unread because what follows may change its tokens."""
    tokens: int


@dataclasses.dataclass(frozen=True)
class Place:
    """A cursor, with all that the model has read around it."""

    above: Scorer
    """Has read the lines above, and recalls nothing below."""
    typed: str
    """The text from there to the cursor."""
    scorer: Scorer
    cuts: list[Cut]
    gap: Gap
    line_end: str
    tokens: int
    cached_tokens: int
    is_truncated: bool


class Suggester:
    """All that it keeps is looked up by the very text that it came from."""

    def __init__(self, memory: Memory, healer: TokenHealer | None) -> None:
        """Every prefix follows `memory`."""
        self._memory, self._healer, self._tokenizer = memory, healer, memory._stored.tokenizer
        affordable = _PARAMETERS_IN_A_ROUND // memory._scorer.network.count_parameters()
        self._width = max(_NARROWEST_BEAM, min(_WIDEST_BEAM, affordable))
        self._usual = self._recalled = Recalled(memory._scorer.corpus, memory._scorer.own_copy)
        self._encode_segment = functools.lru_cache(_KEPT_PARAGRAPHS)(self._encode_new_segment)
        self._read_above = functools.lru_cache(_KEPT_TEXTS)(self._read_new_above)
        self._index = functools.lru_cache(_KEPT_TEXTS)(self._index_new_aside)

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled model holds none of the text that it was asked about."""
        return Suggester, (self._memory, self._healer)

    def suggest(self, prefix: str, suffix: str, min_confidence: float | None) -> Suggestion:
        rounds = self.search(self.read(prefix, suffix), min_confidence)
        while True:
            try:
                next(rounds)
            except StopIteration as end:
                return end.value[0]

    def read(
        self,
        prefix: str,
        suffix: str,
        extra: str = "",
        stops: Sequence[str] = (),
        recalled: Recalled | None = None,
    ) -> Place:
        """`extra` is other text that may be relevant. No suggestion holds one of the `stops`."""
        earlier, self._recalled = self._recalled, recalled or self._usual
        is_same = (
            earlier.corpus is self._recalled.corpus and earlier.hidden == self._recalled.hidden
        )
        if self._memory._scorer.network.absorbs_evidence and not is_same:
            self._read_above.cache_clear()
        around = prefix[-MOST_CHARACTERS:] + suffix[:MOST_CHARACTERS]
        line_end = "\r\n" if 2 * around.count("\r\n") > around.count("\n") else "\n"
        prefix, suffix, extra, *stops = map(_as_in_training, (prefix, suffix, extra, *stops))
        start = max(prefix.rfind("\n") + 1, len(prefix) - _LONGEST_LINE)
        hits = self._read_above.cache_info().hits
        above = self._read_above(prefix[max(0, start - MOST_CHARACTERS) : start])
        cached_tokens = above.tokens * (self._read_above.cache_info().hits > hits)
        scorer, typed = self._recalling(above.scorer), above.tail + prefix[start:]
        if scorer.document is not None:
            scorer.document = scorer.document.with_asides(self.asides(extra, suffix))
        ids = self._tokenizer.encode(typed)
        sure, cuts = split_prompt(ids, self._healer)
        # The search's first pass reads the others at next to no cost.
        at_once = max(1 - len(scorer.pending), len(sure) - _LEFT_PENDING, 0)
        continue_reading(scorer, sure[:at_once])
        scorer.pending = np.array([*scorer.pending, *sure[at_once:]], np.int64)
        return Place(
            self._recalling(above.scorer),
            typed,
            scorer,
            cuts,
            Gap(prefix, suffix, stops, self._recalled.has_name),
            line_end,
            tokens=above.tokens + len(ids),
            cached_tokens=cached_tokens,
            is_truncated=max(start, len(suffix), len(extra)) > MOST_CHARACTERS,
        )

    def read_ahead(self, prefix: str) -> Iterator[bool]:
        """A step at a time, have a network read what it puts off until a suggestion there.

        It then reads from where it will start a few lines later, if that is another place.
        """
        prefix = _as_in_training(prefix[-MOST_CHARACTERS:])
        later = self._read_above(prefix[: prefix.rfind("\n") + 1], _TOKENS_FORESEEN).scorer
        for scorer in (self.read(prefix, "").scorer, later):
            while scorer.network.unread(scorer.state):
                scorer.network.catch_up(scorer.state, _READ_IN_A_STEP)
                yield True

    def search(
        self,
        place: Place,
        min_confidence: float | None,
        max_tokens: int = MOST_TOKENS,
        count: int = 1,
    ) -> Generator[None, None, list[Suggestion]]:
        """Gives `count` suggestions, and yields wherever it can be paused."""
        check_confidence(min_confidence)
        forecast, tokens = Forecast(), min(max_tokens, MOST_TOKENS)
        is_one_line = min_confidence == 0
        for_more_lines = np.inf if is_one_line else LEAST_FOR_MORE_LINES
        budget = Budget(self._width, tokens, _LEAST_BRANCH, for_more_lines, is_one_line)
        if max_tokens and len(place.scorer.pending):
            search = BeamSearch(forecast, self._tokenizer, place.gap, budget)
            try:
                yield from search.run(place.scorer, place.cuts)
            except FloatingPointError as error:
                raise place.scorer.overflow() from error
            forecast.revise(dict.fromkeys(filter(place.gap.repeats_a_line, forecast.fills), 0.0))
            forecast.revise(self._weighed_by_the_line_below(forecast, place))
            self._add_copies(forecast, place.gap, tokens)
        return [
            dataclasses.replace(each, text=each.text.replace("\n", place.line_end))
            for each in choose(forecast, place.gap, min_confidence, count)
        ]

    def asides(self, extra: str, suffix: str) -> list[Aside]:
        """The texts for recall alone, if the model has it."""
        texts = (extra[-MOST_CHARACTERS:], suffix[:MOST_CHARACTERS])
        has_recall = self._memory._scorer.document is not None
        return [self._index(text) for text in texts if has_recall and text.strip()]

    def _weighed_by_the_line_below(self, forecast: Forecast, place: Place) -> dict[bytes, float]:
        """The likeliest lines share out their probability by how well each leads on to it."""
        tokenizer, fills = self._tokenizer, forecast.fills
        ranked = sorted(fills, key=lambda text: -fills[text])[: min(_RIVALS, self._width)]
        rivals = [text for text in ranked if fills[text] > fills[ranked[0]] / 20]
        if len(rivals) < 2 or not place.gap.next_lines or not len(place.above.pending):
            return {}
        below = tokenizer.decode(tokenizer.encode(place.gap.next_lines)[:_TOKENS_BELOW])
        lines = [place.typed + text.decode(errors="replace") for text in rivals]
        rows = tokenizer.encode_segments([line + below for line in lines])
        known = list(map(len, map(common_beginning, rows, tokenizer.encode_segments(lines))))
        evidence = place.above.log_probs_of_ends(rows, known)
        before = np.array([fills[text] for text in rivals])
        trust = 1.0 if place.above.network.is_well_read else _TRUST_IN_THE_LINE_BELOW
        after = before * np.exp(trust * (evidence - evidence.max()))
        return dict(zip(rivals, (after * before.sum() / after.sum()).tolist(), strict=True))

    def _add_copies(self, forecast: Forecast, gap: Gap, most_tokens: int) -> None:
        total, odds = forecast.total, odds_of_copies(gap)
        for rest in sorted(odds, key=lambda rest: -odds[rest])[:_COPIES]:
            if len(self._tokenizer.encode(rest.decode())) <= most_tokens:
                forecast.add_line(rest + b"\n", odds[rest] * total, gap.end_of(rest + b"\n"))

    def _recalling(self, scorer: Scorer) -> Scorer:
        scorer = scorer.fork()
        scorer.corpus, scorer.own_copy, _ = self._recalled
        return scorer

    def _read_new_above(self, text: str, foreseen: int = 0) -> _Above:
        *segments, tail = self._segments(self._memory._tail + text) or [""]
        scorer, ids = self._recalling(self._memory._scorer), self._encode(segments)
        continue_reading(scorer, [])
        skimmed = min(len(ids), scorer.network.first_read(np.pad(ids, (0, foreseen))))
        scorer.skim(ids[:skimmed])
        continue_reading(scorer, ids[skimmed:].tolist())
        scorer.corpus = None  # It may be kept for longer than the corpus is.
        return _Above(scorer, tail, len(ids))

    def _index_new_aside(self, text: str) -> Aside:
        scorer = self._memory._scorer
        assert scorer.document is not None
        ids = np.insert(self._encode(self._segments(text)), 0, ~scorer.network.shape.start_token)
        return scorer.document.index_aside(ids.astype(np.int32))

    def _segments(self, text: str) -> list[str]:
        """Paragraphs stay the same while an editor's window of lines slides over them."""
        return list(self._tokenizer.segments(re.split(r"(?<=\n\n)(?=[ \t]*\S)", text)))

    def _encode(self, segments: list[str]) -> Ids:
        return np.concatenate([np.empty(0, np.int64), *map(self._encode_segment, segments)])

    def _encode_new_segment(self, segment: str) -> Ids:
        return np.array(self._tokenizer.encode_segments([segment])[0], np.int64)


def _as_in_training(text: str) -> str:
    """With LF for CRLF, and without half characters, which editors leave where they cut a text."""
    return text.encode(errors="replace").decode().replace("\r\n", "\n")
