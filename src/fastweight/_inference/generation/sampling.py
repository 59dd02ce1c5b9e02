"""Choosing one token from its logits."""

import dataclasses
import math
import numbers
from collections.abc import Collection

import numpy as np

from fastweight._errors import InputError
from fastweight._model.network import Logits

_HOTTEST = 1e30  # Every token is equally likely by then, and float32 can still hold it.
PENALISED_TOKENS = 64
"""How many of the latest generated tokens the penalties count. A prompt is there to be quoted."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k", "seed"):
            value = getattr(self, name)
            if value is None and name != "max_tokens":
                continue
            if not isinstance(value, numbers.Integral) or int(value) < 0:
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} must be a whole number, 0 or more, not {value!r}.")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"--temperature must be 0 (greedy) or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if not 1e-3 <= self.repetition_penalty <= 1e3:
            raise InputError(
                "--repetition-penalty must be from 0.001 to 1000, where 1 is none, not "
                f"{self.repetition_penalty}."
            )
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError("Each --stop must be a text of at least one character.")


def penalise(logits: Logits, recent: Collection[int], settings: Sampling) -> Logits:
    """Lower the logits of the `recent` tokens, in a copy.

    The repetition penalty is CTRL's, which divides a positive logit and multiplies a negative one.
    Our logits have no natural zero, so that is put where a token is as likely as in a blind guess.
    """
    factor = settings.repetition_penalty
    once, each = settings.presence_penalty, settings.frequency_penalty
    if not recent or (factor, once, each) == (1, 0, 0):
        return logits
    tokens, counts = np.unique(list(recent), return_counts=True)
    logits = logits - logits.max()
    logits -= np.log(np.exp(logits).mean())
    own = logits[tokens]
    logits[tokens] = np.where(own > 0, own / factor, own * factor) - once - each * counts
    return logits


def sample(logits: Logits, settings: Sampling, rng: np.random.Generator) -> int:
    """Draw an index. Top-k applies first, and top-p to the probabilities that it leaves."""
    best = int(logits.argmax())  # A NaN counts as the largest.
    if not math.isfinite(logits[best]):
        raise FloatingPointError
    if settings.temperature < 1e-6:
        return best
    kept = None
    if settings.top_k and settings.top_k < len(logits):
        kept = np.sort(np.argpartition(logits, -settings.top_k)[-settings.top_k :])
    gaps = (logits if kept is None else logits[kept]) - logits[best]
    weights = np.exp(gaps / min(settings.temperature, _HOTTEST))
    if settings.top_p < 1:
        order = np.argsort(-weights)
        mass = weights[order].cumsum(dtype=np.float64)
        weights[order[mass.searchsorted(settings.top_p * mass[-1]) + 1 :]] = 0
    mass = weights.cumsum(dtype=np.float64)
    index = int(mass.searchsorted(rng.random() * mass[-1], side="right"))
    return index if kept is None else int(kept[index])
