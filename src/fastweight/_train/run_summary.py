"""How a command ended."""

import dataclasses
from pathlib import Path

from fastweight._errors import FastweightError


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """How a call of `fastweight.train` ended."""

    run: Path
    step: int
    parameters: int
    best_step: int | None
    best_loss: float | None
    """On the validation text, in nats per token."""
    stop_reason: str
    """steps, epochs, time, patience, overfit, stop_after, or the name of a signal."""
    tokens_per_second: float
    """Over the run's training steps, leaving out evaluation and saving."""
    recall: str = "off"
    """What the model recalls, as it did for `best_loss`: corpus, document or off."""
    base: str | None = None
    """The frozen model under it, if there is one."""


class DivergedError(FastweightError):
    def __init__(self, message: str, result: TrainResult) -> None:
        super().__init__(message, result)  # So that it can be pickled.
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])
