"""How far a run has come through its plan."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Counters:
    """The part of the state that is plain numbers."""

    step: int = 0
    position: float = 0.0
    """In the schedule."""
    stages: int = 1
    """How many of the plan's stages the run knows of."""
    samples: int = 0
    tokens: int = 0
    micro_batch: int = 1
    seconds: float = 0.0
    """Wall clock of all the commands so far."""
    training_seconds: float = 0.0
    best_step: int | None = None
    best_loss: float | None = None
    pause_loss: float | None = None
    """If the extra evaluation at a pause beat the best. It is forgotten when the run goes on."""
    best_without_corpus: float | None = None
    pause_without_corpus: float | None = None
    """The same two losses when only the document is recalled."""
    metrics_bytes: int = 0
    metrics_crc32: int = 0
    """Of those bytes of metrics.jsonl."""
    last_record: dict[str, Any] | None = None
    """The line that follows `metrics_bytes`, as it would be had there been no pause."""
    is_logged: bool = True
    """False in a checkpoint from between a step's update and its line of metrics."""
    evaluation: list[float] | None = None
    """The `ValidationSums` so far, while the step's scheduled evaluation is unfinished."""
    stop_reason: str | None = None
    first_loss: float | None = None
    steps_astray: int = 0
    """How many of the latest steps had a loss far above both that and a uniform guess."""

    @property
    def next_to_log(self) -> int:
        return self.step + 1 if self.is_logged else self.step

    def best(self) -> tuple[int | None, float | None]:
        """The step and loss of the model in best/."""
        if self.pause_loss is None:
            return self.best_step, self.best_loss
        return self.step, self.pause_loss

    def best_loss_without_corpus(self) -> float | None:
        return self.best_without_corpus if self.pause_loss is None else self.pause_without_corpus

    def tokens_per_second(self) -> float:
        return self.tokens / self.training_seconds if self.training_seconds else 0.0

    def loss_to_beat(self, useless_loss: float) -> float:
        return useless_loss if self.best_loss is None else self.best_loss
