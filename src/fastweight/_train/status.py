"""The live line: step, loss, validation, speed and time left."""

import math
from collections.abc import Mapping
from typing import Any

from fastweight._progress import Update, log
from fastweight._train.journal import Journal
from fastweight._train.plan import Plan
from fastweight._train.state import Tally


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


class Status:
    def __init__(self, plan: Plan, tally: Tally, journal: Journal | None, update: Update) -> None:
        self._plan, self._tally, self._journal, self._update = plan, tally, journal, update
        self._first_step, self._first_seconds = tally.step, tally.seconds
        self._marked_tokens, self._marked_seconds = tally.tokens, tally.training_seconds
        self._speed: float | None = None
        self._loss: float | None = None
        self._validation = "–"

    def show(self, record: Mapping[str, Any]) -> None:
        if self._journal is None:
            return
        plan, tally = self._plan, self._tally
        if record["skipped"]:
            log.warning("Step %d was skipped: its loss or gradient was not finite.", tally.step)
        if (loss := record["loss"]) is not None:
            self._loss = loss if self._loss is None else self._loss + (loss - self._loss) / 10
        if record.get("val_bits_per_byte") is not None:
            self._validation = f"{record['val_bits_per_byte']:.3f}"
        # The interval grows with the run, so that a long one logs a few thousand of these.
        if tally.training_seconds - self._marked_seconds >= max(1.0, tally.training_seconds / 500):
            self._mark_speed(self._journal)

        if plan.steps is not None:
            each = (tally.seconds - self._first_seconds) / (tally.step - self._first_step)
            done, left = tally.step / plan.steps, (plan.steps - tally.step) * each
        else:
            assert plan.time is not None
            done, left = tally.position / plan.stages[-1].end, plan.time - tally.seconds
        speed = self._speed or tally.tokens_per_second()
        self._update(
            done,
            f"step {tally.step:,}  loss {math.nan if self._loss is None else self._loss:.3f}  "
            f"val {self._validation} bits/byte  {speed:,.0f} tokens/s  "
            f"{format_duration(left)} left",
        )

    def _mark_speed(self, journal: Journal) -> None:
        tally = self._tally
        seconds = tally.training_seconds - self._marked_seconds
        self._speed = (tally.tokens - self._marked_tokens) / seconds
        self._marked_tokens, self._marked_seconds = tally.tokens, tally.training_seconds
        journal.event("speed", tally.step, seconds=tally.seconds, tokens_per_second=self._speed)

    def close(self) -> None:
        if self._journal is not None:
            if self._tally.tokens > self._marked_tokens:
                self._mark_speed(self._journal)
            self._journal.event("stop", self._tally.step, reason=self._tally.stop_reason)
