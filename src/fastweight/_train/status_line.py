"""The live line: step, loss, validation, speed and time left."""

import math
from collections.abc import Mapping
from typing import Any

from fastweight._plan.counters import Counters
from fastweight._plan.plan import Plan
from fastweight._progress import Update, log
from fastweight._train.metrics import MetricsLog


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


class Status:
    def __init__(
        self, plan: Plan, counters: Counters, metrics_log: MetricsLog | None, update: Update
    ) -> None:
        self._plan, self._counters = plan, counters
        self._metrics_log, self._update = metrics_log, update
        self._first_step, self._first_seconds = counters.step, counters.seconds
        self._marked_tokens, self._marked_seconds = counters.tokens, counters.training_seconds
        self._speed: float | None = None
        self._loss: float | None = None
        self._validation = "–"
        self._has_warned = False

    def show(self, record: Mapping[str, Any]) -> None:
        if self._metrics_log is None:
            return
        plan, counters = self._plan, self._counters
        if record["skipped"]:
            log.warning("Step %d was skipped: its loss or gradient was not finite.", record["step"])
        if (loss := record["loss"]) is not None:
            self._loss = loss if self._loss is None else self._loss + (loss - self._loss) / 10
        if record.get("val_bits_per_byte") is not None:
            self._validation = f"{record['val_bits_per_byte']:.3f}"
            self._warn_if_diverged(record)
        # The interval grows with the run, so that a long one logs a few thousand of these.
        if counters.training_seconds - self._marked_seconds >= max(
            1.0, counters.training_seconds / 500
        ):
            self._mark_speed(self._metrics_log)

        if plan.steps is not None:
            each = (counters.seconds - self._first_seconds) / max(
                1, counters.step - self._first_step
            )
            done, left = counters.step / plan.steps, (plan.steps - counters.step) * each
        else:
            assert plan.time is not None
            done, left = counters.position / plan.stages[-1].end, plan.time - counters.seconds
        speed = self._speed or counters.tokens_per_second()
        # Abbreviated, so that the line and its bar fit 80 columns.
        rate = f"{speed / 1000:,.0f}k" if speed >= 10_000 else f"{speed:,.0f}"
        self._update(
            done,
            f"step {counters.step:,}  "
            f"loss {math.nan if self._loss is None else self._loss:.3f} nats/tok  "
            f"val {self._validation} bits/byte  {rate} tok/s  "
            f"{format_duration(left)} left",
        )

    def _warn_if_diverged(self, record: Mapping[str, Any]) -> None:
        """Once, and while there is still time to be saved. `conclude` judges the end."""
        plan, counters = self._plan, self._counters
        is_midway = counters.position > plan.warmup and counters.stop_reason is None
        is_guessing = min(record["val_loss"], record["loss"] or math.inf) >= plan.guessing_loss
        if is_midway and is_guessing and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"At step {counters.step:,} the model is no better than guessing. If it stays so, "
                "it has diverged, and needs a lower learning rate."
            )

    def _mark_speed(self, metrics_log: MetricsLog) -> None:
        counters = self._counters
        seconds = counters.training_seconds - self._marked_seconds
        self._speed = (counters.tokens - self._marked_tokens) / seconds
        self._marked_tokens, self._marked_seconds = counters.tokens, counters.training_seconds
        metrics_log.event(
            "speed", counters.step, seconds=counters.seconds, tokens_per_second=self._speed
        )

    def close(self) -> None:
        if self._metrics_log is not None:
            if self._counters.tokens > self._marked_tokens:
                self._mark_speed(self._metrics_log)
            self._metrics_log.event("stop", self._counters.step, reason=self._counters.stop_reason)
