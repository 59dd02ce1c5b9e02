"""The settings of the Axiom engine's model."""

import dataclasses
import math
from typing import Literal

from fastweight._errors import InputError
from fastweight._model.shape import Shape

RATE_POSITIONS = 512
"""The positions with a learned rate of their own. Later ones share the last."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class AxiomShape(Shape):
    """`start_token` may be -1, meaning that there is none, as in the engine."""

    inner_lr: float = 1e-3
    norm_eps: float = 1e-6
    stabilize: bool = False
    learned_gate: bool = False
    gradient: Literal["token", "window"] = "window"
    """Cut the gradient at every token, as Axiom's trainer does, or only at the window's start."""

    def __post_init__(self) -> None:
        if self.gradient not in ("token", "window"):
            raise InputError(f"gradient must be 'token' or 'window', not {self.gradient!r}.")
        for name in ("vocab_size", "d_model", "layers"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, not {getattr(self, name)}.")
        for name in ("inner_lr", "norm_eps"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"{name} must be finite and 0 or more, not {getattr(self, name)}.")
