"""Continues a prompt that may end inside a token.

`impor` is encoded as tokens that never precede a `t` in training, where `import` is one token.
Whatever follows, one token of the whole text covers the prompt's last byte. Each place where that
token could begin is a *cut*, and each token that could stand there is a *way*, which is weighed by
its probability. So `sys` can go on to be `sy` `stem`, and a line break with four spaces can give
the last of them to ` return`.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastweight._inference.scoring.scorer import Scorer
from fastweight._model.network import Logits
from fastweight._tokens.tokenizer import Tokenizer

# A cut that is this much less likely than another is not worth a pass of the network.
_NEGLIGIBLE = math.log(1e-4)


class Cut(NamedTuple):
    before: list[int]
    """The tokens from the prompt's sure ones up to the cut."""
    covering: list[int]
    """The tokens that start with all the rest of the text."""
    known: int
    """The bytes in that rest."""


def common_beginning(*sequences: list[int]) -> list[int]:
    columns = zip(*sequences, strict=False)
    return [ids[0] for ids in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns)]


class Ways:
    """The ways to cover the end of a prompt, by number."""

    def __init__(
        self, scorer: Scorer, cuts: Sequence[Cut], bytes_of: Callable[[int], bytes]
    ) -> None:
        """`scorer` has read the sure tokens, and is left as it is."""
        self._cuts, self._bytes = list[Cut](), bytes_of
        predicted: dict[tuple[int, ...], Logits] = {}

        def log_prob_at_most(cut: Cut) -> float:
            steps = ((tuple(cut.before[:at]), token) for at, token in enumerate(cut.before))
            return sum(predicted[path][token] for path, token in steps if path in predicted)

        weights, best, left = [], -math.inf, sorted(cuts, key=lambda cut: -len(cut.before))
        while left:
            left.remove(cut := max(left, key=log_prob_at_most))
            if log_prob_at_most(cut) < best + _NEGLIGIBLE:
                break
            if (path := tuple(cut.before)) not in predicted:
                # One pass also gives the predictions after each beginning of its tokens.
                rows = scorer.predict(path)[0].float().log_softmax(-1).cpu().numpy()
                predicted = {path[:count]: row for count, row in enumerate(rows)} | predicted
            self._cuts.append(cut)
            weights.append(log_prob_at_most(cut) + predicted[path][cut.covering])
            best = max(best, weights[-1].max())
        self.logits: Logits = np.concatenate(weights)

    def ids(self, way: int) -> list[int]:
        """What the model reads after the sure tokens."""
        cut, token = self._find(way)
        return [*cut.before, token]

    def extra(self, way: int) -> bytes:
        """How far their text goes beyond the prompt."""
        cut, token = self._find(way)
        return self._bytes(token)[cut.known :]

    def _find(self, way: int) -> tuple[Cut, int]:
        for cut in self._cuts:
            if way < len(cut.covering):
                return cut, cut.covering[way]
            way -= len(cut.covering)
        raise IndexError(way)


class TokenHealer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._bytes = tokenizer, tokenizer.token_bytes
        self._ids = sorted(range(tokenizer.vocab_size), key=self._bytes)
        self._longest = int(tokenizer.byte_lengths.max())

    def split(self, ids: list[int]) -> tuple[list[int], list[Cut]]:
        """The tokens that no later text can change, and the cuts, unless there is only one way."""
        held = self._last_segment(ids)
        text, cuts = self._text(held), []
        for place in range(max(0, len(text) - self._longest), len(text)):
            covering = self._starting_with(text[place:])
            if covering and (before := self._tokens_before(place, held)) is not None:
                cuts.append(Cut(before, covering, len(text) - place))
        if sum(len(cut.covering) for cut in cuts) < 2:
            return ids, []
        common = common_beginning(*(cut.before for cut in cuts))
        cuts = [cut._replace(before=cut.before[len(common) :]) for cut in cuts]
        return ids[: len(ids) - len(held)] + common, cuts

    def _last_segment(self, ids: list[int]) -> list[int]:
        """Its tokens, or those of its end if it is long. They begin with a whole character."""
        ending = ids[-2 * self._longest :]
        segments = list(self._tokenizer.segments([_characters(self._text(ending))]))
        size = len(segments[-1].encode()) if segments else 0
        sizes = list(itertools.accumulate(len(self._bytes(id)) for id in reversed(ending)))
        for start, id in enumerate(ending):
            if sizes[-1 - start] <= size and not b"\x80" <= self._bytes(id) < b"\xc0":
                return ending[start:]
        return []

    def _tokens_before(self, cut: int, held: list[int]) -> list[int] | None:
        """The whole text's tokens up to `cut`, if one of them ends there. None if none can."""
        text = self._text(held)
        ends = list(itertools.accumulate((len(self._bytes(id)) for id in held), initial=0))
        if cut in ends:
            return held[: ends.index(cut)]
        ids = self._tokenizer.encode_beginning(_characters(text), cut)
        return ids if self._text(ids) == text[:cut] else None

    def _text(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self._bytes, ids))

    def _starting_with(self, start: bytes) -> list[int]:
        first = bisect.bisect_left(self._ids, start, key=self._bytes)
        stop = bisect.bisect_right(self._ids, start, key=lambda id: self._bytes(id)[: len(start)])
        return self._ids[first:stop]


def _characters(text: bytes) -> str:
    """A last one that is cut short is completed, with a neighbour of what it would have been."""
    return (text + b"\xa0" * 3).decode(errors="ignore")
