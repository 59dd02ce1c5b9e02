"""Continues a prompt that may end inside a token.

`impor` is encoded as tokens that never precede a `t` in training, where `import` is one token.
So the prompt's last tokens are held back, and each way to cover their text is weighed by its
probability: some of them as they are, then one token that starts with all the rest.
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
        self._bytes = tokenizer.token_bytes
        self._ids = sorted(range(tokenizer.vocab_size), key=self._bytes)
        self._longest = int(tokenizer.byte_lengths.max())

    def count_unsure(self, ids: Sequence[int]) -> int:
        """How many of the last tokens could, together, be the start of a longer one."""
        unsure, ending = 0, b""
        for count, id in enumerate(reversed(ids), 1):
            ending = self._bytes(id) + ending
            if len(ending) >= self._longest:
                break
            if any(self._bytes(other) != ending for other in self._starting_with(ending)):
                unsure = count
        return unsure

    def heal(self, scorer: Scorer, held: list[int], choose: Callable[[Logits], int]) -> Healed:
        """Choose what follows the text that `scorer` has read. The scorer is left as it is."""
        logits, _ = scorer.predict(held[:-1])
        log_probs = logits.float().log_softmax(-1).cpu().numpy()
        ways, weights, so_far = [], [], 0.0
        for kept, id in enumerate(held):
            rest = b"".join(map(self._bytes, held[kept:]))
            covering = self._starting_with(rest)
            ways += [(kept, token, len(rest)) for token in covering]
            weights.append(so_far + log_probs[kept, covering])
            so_far += log_probs[kept, id]
        kept, token, known = ways[choose(np.concatenate(weights))]
        return Healed([*held[:kept], token], self._bytes(token)[known:])

    def _starting_with(self, start: bytes) -> list[int]:
        later = self._ids[bisect.bisect_left(self._ids, start, key=self._bytes) :]
        return list(itertools.takewhile(lambda id: self._bytes(id).startswith(start), later))
