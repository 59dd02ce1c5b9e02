"""The wall clock of a run, over all the commands that have worked on it."""

import collections
import contextlib
import statistics
import time
from collections.abc import Iterator

from fastweight._plan.plan import Plan

# For the closing sample, and for the interpreter to exit.
_EXIT_SECONDS = 0.35
_STARTING_STEPS = 10
_RECENT_STEPS = 15


class Clock:
    def __init__(self, started: float, earlier_seconds: float) -> None:
        """`started` is when this command began, by `time.monotonic`."""
        self._origin = started - earlier_seconds
        self.durations = {"step": 0.0, "evaluation": 0.0, "save": 0.0}
        """How long each took last time."""
        self._recent_steps = collections.deque[float](maxlen=_RECENT_STEPS)

    def seconds(self) -> float:
        return time.monotonic() - self._origin

    @contextlib.contextmanager
    def timing(self, what: str) -> Iterator[None]:
        start = time.perf_counter()  # On Windows, `monotonic` ticks more slowly than a step.
        yield
        self.durations[what] = time.perf_counter() - start
        if what == "step":
            self._recent_steps.append(self.durations[what])

    def evaluation_seconds(self, evaluation_in_steps: float) -> float:
        # One stalled step, multiplied up to an evaluation, would end the run there and then.
        step = statistics.median_low(self._recent_steps) if len(self._recent_steps) > 1 else 0
        return self.durations["evaluation"] or evaluation_in_steps * step

    def closing_seconds(self, evaluation_in_steps: float, background_save: float = 0) -> float:
        """What to keep back for the last evaluation, a checkpoint on each side and the model."""
        saves = 3 * max(self.durations["save"], background_save)
        return self.evaluation_seconds(evaluation_in_steps) + saves + _EXIT_SECONDS


def least_training_seconds(plan: Plan) -> float:
    """A run that starts too late ends late, rather than on time with a model of no use."""
    return min(1.0, (plan.time or 0) / 5)


def advance_by_time(plan: Plan, step: int, position: float, spent: float, left: float) -> float:
    """Use up as much of the remaining schedule as a step did of the remaining time, or steps."""
    end = plan.stages[-1].end
    if left <= 0:
        return end
    advance = (end - position) * spent / (spent + left)
    if plan.most_steps is not None:
        advance = max(advance, (end - position) / (plan.most_steps - step + 1))
    # The first steps are slow while libraries start, and must not swallow the warm-up.
    is_starting = (
        position < min(plan.warmup, _STARTING_STEPS) and left > 2 * _STARTING_STEPS * spent
    )
    return position + (min(advance, 1.0) if is_starting else advance)
