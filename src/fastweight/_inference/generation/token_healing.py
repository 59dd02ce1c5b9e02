"""Continues a prompt that may end inside a token.

`impor` is encoded as tokens that never precede a `t` in training, where `import` is one token.
So the prompt's last tokens are held back, and each way to cover their text is weighed by its
probability: the tokens of some of it, then one token that starts with all the rest. That token may
begin inside one of the prompt's own, as when `sys` goes on to be `sy` `stem`.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastweight._inference.scoring.scorer import Scorer
from fastweight._model.decoder import Logits
from fastweight._tokens.tokenizer import Tokenizer


class _Cut(NamedTuple):
    before: list[int]
    covering: list[int]
    """The tokens that start with all the rest of the text."""
    known: int
    """The bytes in that rest."""


class Ways:
    """The ways to cover the text of the held tokens, by number."""

    def __init__(self, cuts: list[_Cut], logits: Logits, bytes_of: Callable[[int], bytes]) -> None:
        self._cuts, self.logits, self._bytes = cuts, logits, bytes_of

    def ids(self, way: int) -> list[int]:
        """What the model reads in place of the held tokens."""
        cut, token = self._find(way)
        return [*cut.before, token]

    def extra(self, way: int) -> bytes:
        """How far their text goes beyond the prompt."""
        cut, token = self._find(way)
        return self._bytes(token)[cut.known :]

    def _find(self, way: int) -> tuple[_Cut, int]:
        for cut in self._cuts:
            if way < len(cut.covering):
                return cut, cut.covering[way]
            way -= len(cut.covering)
        raise IndexError(way)


class TokenHealer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode, self._bytes = tokenizer.encode, tokenizer.token_bytes
        self._ids = sorted(range(tokenizer.vocab_size), key=self._bytes)
        self._longest = int(tokenizer.byte_lengths.max())

    def count_unsure(self, ids: Sequence[int]) -> int:
        """How many of the last tokens hold text that could be the start of a longer token."""
        unsure, ending = 0, b""
        for count, id in enumerate(reversed(ids), 1):
            for byte in reversed(self._bytes(id)):
                ending = bytes([byte]) + ending
                if len(ending) >= self._longest:
                    return unsure
                if any(self._bytes(other) != ending for other in self._starting_with(ending)):
                    unsure = count
        return unsure

    def ways(self, scorer: Scorer, held: list[int]) -> Ways:
        """What may follow the text that `scorer` has read. The scorer is left as it is."""
        text, cuts = self._text(held), []
        for place in range(len(text)):
            covering = self._starting_with(text[place:])
            if covering and (before := self._tokens_before(place, held)) is not None:
                cuts.append(_Cut(before, covering, len(text) - place))
        # One pass also gives the predictions after each beginning of its tokens.
        predicted: dict[tuple[int, ...], Logits] = {}
        for before, _, _ in reversed(cuts):
            if tuple(before) not in predicted:
                log_probs = scorer.predict(before)[0].float().log_softmax(-1).cpu().numpy()
                for count in range(len(before) + 1):
                    predicted.setdefault(tuple(before[:count]), log_probs[: count + 1])
        weights = []
        for before, covering, _ in cuts:
            log_probs = predicted[tuple(before)]
            weights.append(log_probs[range(len(before)), before].sum() + log_probs[-1, covering])
        return Ways(cuts, np.concatenate(weights), self._bytes)

    def _text(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self._bytes, ids))

    def _tokens_before(self, cut: int, held: list[int]) -> list[int] | None:
        """Tokens for the first `cut` bytes of `held`, or None if they cannot be encoded alone."""
        kept = max(count for count in range(len(held)) if len(self._text(held[:count])) <= cut)
        part = self._text(held)[len(self._text(held[:kept])) : cut]
        ids = self._encode(part.decode(errors="ignore"))
        return [*held[:kept], *ids] if self._text(ids) == part else None

    def _starting_with(self, start: bytes) -> list[int]:
        first = bisect.bisect_left(self._ids, start, key=self._bytes)
        stop = bisect.bisect_right(self._ids, start, key=lambda id: self._bytes(id)[: len(start)])
        return self._ids[first:stop]
