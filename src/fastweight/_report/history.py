"""What a report says about one run. Its logs are only read, so it may be going on meanwhile."""

import array
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from fastweight._plan.plan import Plan
from fastweight._storage.run_folder import RunFolder
from fastweight._train.metrics import read_lines

Values = npt.NDArray[np.float64]

_COLUMNS = (
    "step",
    "loss",
    "lr",
    "grad_norm",
    "tokens",
    "skipped",
    "val_loss",
    "val_bits_per_byte",
    "val_loss_without_corpus",
)
_LARGEST = 3.5e38  # A float32. Sums and axes of anything larger could overflow.


@dataclasses.dataclass
class Attempt:
    """One command's part in a run."""

    first_step: float
    last_step: float
    started: float
    hardware: str
    stop_reason: str | None = None
    """None if it was killed, or is still going."""


@dataclasses.dataclass(frozen=True)
class History:
    metrics: dict[str, Values]
    """A value for each step, which is NaN where the step has none."""
    speed: dict[str, Values]
    """`step`, `seconds` and `tokens_per_second`, every few steps."""
    attempts: list[Attempt]

    def last(self, column: str) -> float:
        values = self.metrics[column]
        return float(np.nan_to_num(values[-1])) if len(values) else 0.0

    def best(self, column: str) -> float:
        """A column's value at the lowest validation loss, or NaN before any evaluation."""
        losses = self.metrics["val_loss"]
        return math.nan if np.isnan(losses).all() else self.metrics[column][np.nanargmin(losses)]

    def skipped_steps(self) -> Values:
        return self.metrics["step"][self.metrics["skipped"] == 1]

    def resumed_steps(self) -> Values:
        return np.array([attempt.first_step for attempt in self.attempts[1:]])


def _number(record: Mapping[str, Any], name: str) -> float:
    value = record.get(name)
    is_usable = isinstance(value, int | float) and abs(value) <= _LARGEST
    return float(value) if is_usable else math.nan  # type: ignore[arg-type]


def read_history(run: RunFolder) -> History:
    columns = {name: array.array("d") for name in _COLUMNS}  # 72 bytes a step, however many.
    for record in read_lines(run.metrics):
        if not math.isnan(_number(record, "step")):
            for name, column in columns.items():
                column.append(_number(record, name))
    metrics = {name: np.asarray(column) for name, column in columns.items()}
    history = History(metrics, *_read_events(run))
    if history.attempts:
        history.attempts[-1].last_step = history.last("step")
    return history


def _read_events(run: RunFolder) -> tuple[dict[str, Values], list[Attempt]]:
    marks: list[dict[str, Any]] = []
    attempts: list[Attempt] = []
    for event in read_lines(run.events):
        kind, step = event.get("event"), _number(event, "step")
        if kind == "start":
            # What a killed attempt did after its last checkpoint has been done again.
            while marks and marks[-1]["step"] > step:
                marks.pop()
            hardware = "{} × {}, {}".format(*map(event.get, ("processes", "device", "precision")))
            attempts.append(Attempt(step, step, _number(event, "time"), hardware))
        elif attempts and not math.isnan(step):
            attempts[-1].last_step = step
            if kind == "speed":
                marks.append(event)
            elif kind == "stop":
                attempts[-1].stop_reason = str(event.get("reason"))
    names = ("step", "seconds", "tokens_per_second")
    return {name: np.array([_number(mark, name) for mark in marks]) for name in names}, attempts


@dataclasses.dataclass
class RunFacts:
    name: str
    plan: Plan | None
    reading: dict[str, Any]
    """The settings with which the corpus was read."""
    history: History
    bytes_per_token: float = np.nan
    """Of the training text."""
    validation_text: tuple[str, int] | None = None
    """Equal for runs whose validation losses can be compared."""
    by_position: tuple[Values, Values] = (np.empty(0), np.empty(0))
    samples: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """Prompts and their continuations."""
    notices: list[str] = dataclasses.field(default_factory=list)
    """What had to be left out, and why."""
