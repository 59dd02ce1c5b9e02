"""Choosing one token from its logits."""

import dataclasses
import math
import numbers

import numpy as np

from fastweight._errors import InputError
from fastweight._model.decoder import Logits

_HOTTEST = 1e30  # Every token is equally likely by then, and float32 can still hold it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()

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
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError("Each --stop must be a text of at least one character.")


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
