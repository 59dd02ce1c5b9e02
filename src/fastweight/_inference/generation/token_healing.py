"""Continues a prompt that may end inside a token.

`impor` is encoded as tokens that never precede a `t` in training, where `import` is one token.
So the prompt's last tokens are held back, and each way to cover their text is weighed by its
probability: the tokens of some of it, then one token that starts with all the rest. That token may
begin inside one of the prompt's own, as when `sys` goes on to be `sy` `stem`.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastweight._inference.scoring.scorer import Scorer
from fastweight._model.decoder import Logits
from fastweight._tokens.tokenizer import Tokenizer


class Healed(NamedTuple):
    ids: list[int]
    """What the model reads in place of the held tokens."""
    extra: bytes
    """How far their text goes beyond the prompt."""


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

    def heal(self, scorer: Scorer, held: list[int], choose: Callable[[Logits], int]) -> Healed:
        """Choose what follows the text that `scorer` has read. The scorer is left as it is."""
        text, ways, weights = self._text(held), [], []
        for cut in range(len(text)):
            covering = self._starting_with(text[cut:])
            if covering and (before := self._tokens_before(cut, held)) is not None:
                log_probs = scorer.predict(before)[0].float().log_softmax(-1).cpu().numpy()
                ways += [(before, token, len(text) - cut) for token in covering]
                weights.append(
                    log_probs[range(len(before)), before].sum() + log_probs[-1, covering]
                )
        before, token, known = ways[choose(np.concatenate(weights))]
        return Healed([*before, token], self._bytes(token)[known:])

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
        later = map(self._ids.__getitem__, range(first, len(self._ids)))
        return list(itertools.takewhile(lambda id: self._bytes(id).startswith(start), later))
