"""Searches the likely continuations of a prompt, and adds up the tokens that spell each text."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from fastweight._inference.generation.token_healing import Cut, Ways
from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.suggesting.gap import Gap
from fastweight._model.network import Logits
from fastweight._tokens.tokenizer import Tokenizer

_NOT_IN_A_WORD = re.compile(rb"[^\w\x80-\xff]")
# A round notes so many new branches, down to this share of the likeliest, and follows a few.
_NOTED, _FAINTEST = 32, 2e-3
# How seldom people add to the white space that their editor has put in.
_REINDENTING = 0.02


class Forecast:
    """Each is a sum over the branches that a search has seen, so it errs on the low side."""

    def __init__(self) -> None:
        self.begins = collections.defaultdict[bytes, float](float)
        """That the text begins with these bytes."""
        self.ends_word = collections.defaultdict[bytes, float](float)
        """That it does, and no letter or digit follows."""
        self.fills = collections.defaultdict[bytes, float](float)
        """That they are all that is missing from the line."""
        self.total = 1.0
        """By which all of them are to be divided."""

    def note(self, text: bytes, known: int, probability: float, end: int | None) -> None:
        """A branch has grown from the first `known` bytes of `text`, and its line may `end`."""
        for size in range(known + 1, len(text) + 1):
            self.begins[text[:size]] += probability
        for found in _NOT_IN_A_WORD.finditer(text, known):
            self.ends_word[text[: found.start()]] += probability
        if end is not None:
            self.fills[text[:end]] += probability

    def add_line(self, line: bytes, probability: float, end: int | None) -> None:
        """From another source than the model, which still says what would follow the line."""
        if before := self.begins.get(line, 0):
            self._scale_what_follows(line, 1 + probability / before)
        self.note(line, 0, probability, end)
        self.total += probability

    def revise(self, fills: Mapping[bytes, float]) -> None:
        """Give some whole lines new probabilities, and their beginnings with them."""
        for line, probability in fills.items():
            before = self.fills[line]
            self.note(line + b"\n", 0, probability - before, len(line))
            if probability < before:
                self._scale_what_follows(line + b"\n", probability / before)

    def _scale_what_follows(self, line: bytes, factor: float) -> None:
        for text in self.begins:
            if text.startswith(line) and text != line:
                self.begins[text] *= factor


class Budget(NamedTuple):
    """It counts work and not time, so that an answer never depends on what else is running."""

    width: int
    tokens: int
    least: float
    """The probability below which a branch is dropped, unless `needs_a_line` and none has ended."""
    least_for_more_lines: float
    needs_a_line: bool


class _Branch(NamedTuple):
    probability: float
    text: bytes
    row: int
    """The decoder's row that it goes on from."""
    unread: list[int]
    """Its tokens that this row has yet to read. Only a healed prompt leaves more than one."""
    tokens: int
    has_ended_line: bool = False


class BeamSearch:
    def __init__(self, forecast: Forecast, tokenizer: Tokenizer, gap: Gap, budget: Budget) -> None:
        """It fills in `forecast`."""
        self._forecast, self._tokenizer, self._gap, self._budget = forecast, tokenizer, gap, budget
        self._best_line = 0.0

    def run(self, scorer: Scorer, cuts: Sequence[Cut]) -> Iterator[None]:
        """`scorer` has read the prompt up to its `cuts`. It can be paused before each round."""
        first, state = scorer.predict()
        root, width = _Branch(1.0, b"", 0, [], 0), self._budget.width
        if cuts:
            ways = Ways(scorer, cuts, self._tokenizer.token_bytes)
            likeliest = _likeliest(_probabilities(ways.logits[None]))
            beam = [self._grow(root, 0, ways.ids(i), ways.extra(i), p) for _, i, p in likeliest]
        else:
            beam = self._expand([root], first.float().cpu().numpy())
        cursor = scorer.branch(width)
        evidence = None if cursor is None else cursor.evidence
        decode = scorer.network.decoder([state] * width, evidence, [scorer.draft] * width)
        while beam := self._prune(beam):
            yield
            tokens, parents = [each.unread[0] for each in beam], [each.row for each in beam]
            if cursor is not None:
                cursor.advance(tokens, parents)
            beam = self._expand(beam, decode(tokens, parents))

    def _expand(self, beam: list[_Branch], logits: Logits) -> list[_Branch]:
        tokenizer = self._tokenizer
        weights = np.array([each.probability * (len(each.unread) < 2) for each in beam])
        probabilities = _probabilities(logits[:, : tokenizer.vocab_size]) * weights[:, None]
        grown: list[_Branch] = [
            each._replace(row=row, unread=each.unread[1:])
            for row, each in enumerate(beam)
            if len(each.unread) > 1
        ]
        for row, token, probability in _likeliest(probabilities):
            if added := tokenizer.token_bytes(token):
                grown.append(self._grow(beam[row], row, [token], added, probability))
            elif token == tokenizer.start_token:  # The end of the text is that of its line.
                self._grow(beam[row], row, [token], b"\n", probability)
        return grown

    def _grow(
        self, parent: _Branch, row: int, ids: list[int], added: bytes, probability: float
    ) -> _Branch:
        text, gap, forecast = parent.text + added, self._gap, self._forecast
        if gap.is_auto_indent and not parent.text and added[:1].isspace():
            forecast.total -= probability * (1 - _REINDENTING)
            probability *= _REINDENTING
        end = None if parent.has_ended_line else gap.end_of(text)
        forecast.note(text, len(parent.text), probability, end)
        if end is not None and probability > self._best_line and gap.takes(text[:end]):
            self._best_line = probability
        has_ended_line = parent.has_ended_line or end is not None
        return _Branch(probability, text, row, ids, parent.tokens + 1, has_ended_line)

    def _prune(self, branches: Sequence[_Branch]) -> list[_Branch]:
        budget, total = self._budget, self._forecast.total
        least = budget.least * total
        if budget.needs_a_line and not self._gap.is_before_words:
            least = min(least, self._best_line / 4)
        beam: list[_Branch] = []
        for branch in sorted(branches, key=lambda each: -each.probability):
            if branch.probability <= least or len(beam) == budget.width:
                break
            if branch.has_ended_line and branch.probability < budget.least_for_more_lines * total:
                continue
            if branch.tokens < budget.tokens and not self._gap.rules_out(branch.text):
                beam.append(branch)
        return beam


def _probabilities(logits: Logits) -> npt.NDArray[np.floating]:
    highest = logits.max(-1, keepdims=True)
    if not np.isfinite(highest).all():
        raise FloatingPointError
    weights = np.exp(logits - highest)
    return weights / weights.sum(-1, keepdims=True)


def _likeliest(probabilities: npt.NDArray[np.floating]) -> Iterator[tuple[int, int, float]]:
    """The row, the column and the value of the largest entries."""
    flat = probabilities.ravel()
    places = np.flatnonzero(flat > flat.max() * _FAINTEST)
    places = places[np.argsort(-flat[places], kind="stable")[:_NOTED]]
    rows, columns = np.divmod(places, probabilities.shape[1])
    return zip(rows.tolist(), columns.tolist(), flat[places].tolist(), strict=True)
