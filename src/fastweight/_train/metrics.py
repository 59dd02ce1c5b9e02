"""What a run tells as it goes: metrics.jsonl, events.jsonl, the live line and TensorBoard."""

import contextlib
import dataclasses
import json
import math
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastweight._errors import InputError
from fastweight._files import explain_write_errors, sync_file
from fastweight._plan.counters import Counters
from fastweight._plan.plan import Plan
from fastweight._progress import Update, log
from fastweight._storage.run_folder import RunFolder

Callback = Callable[[dict[str, Any]], object]
"""Takes a line of metrics.jsonl."""

_CHARTED = (
    "loss",
    "lr",
    "grad_norm",
    "val_loss",
    "val_loss_without_corpus",
    "val_bits_per_byte",
    "loss_scale",
    "overflowed",
)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The records of a JSON Lines file, less a last line that is still being written."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                return
            try:
                yield dict(json.loads(line))
            except (ValueError, TypeError, RecursionError):
                log.warning("Line %d of %s is damaged and was left out.", number, path)


def require_tensorboard() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs a package: pip install tensorboard") from error
    return SummaryWriter


class MetricsLog:
    """Only rank 0 has one."""

    def __init__(self, run: RunFolder, first_step: int, tensorboard: bool) -> None:
        self._run = run
        self._size = self._crc32 = 0
        self._board = None
        if tensorboard:  # purge_step hides whatever an earlier attempt logged from this step on.
            self._board = require_tensorboard()(run.path / "tensorboard", purge_step=first_step)

    def rewind(self, counters: Counters) -> None:
        """Take the metrics back to a checkpoint, since the steps after it will be taken again."""
        self._crc32 = check_metrics(self._run, counters)
        self._size = _cut_to_whole_lines(self._run.metrics, counters.metrics_bytes)
        if self._size != counters.metrics_bytes:
            self._crc32 = leading_crc32(self._run.metrics, self._size)
        _cut_to_whole_lines(self._run.events)
        self.mark(counters)
        if counters.last_record is not None and counters.is_logged:
            self._add_line(counters.last_record)

    def mark(self, counters: Counters) -> None:
        """Note where the file ends, which is where the line of the step in `counters` goes."""
        counters.metrics_bytes, counters.metrics_crc32 = self._size, self._crc32

    def record(self, record: Mapping[str, Any]) -> None:
        if self._board is not None:
            for name in _CHARTED:
                if record.get(name) is not None:
                    self._board.add_scalar(name, record[name], record["step"])
        self._add_line(record)

    def _add_line(self, record: Mapping[str, Any]) -> None:
        line = _append(self._run.metrics, record)
        self._size, self._crc32 = self._size + len(line), zlib.crc32(line, self._crc32)

    def event(self, name: str, step: int, **details: Any) -> None:
        if self._board is not None and name == "speed":
            self._board.add_scalar("tokens_per_second", details["tokens_per_second"], step)
        _append(self._run.events, {"event": name, "step": step, "time": time.time(), **details})

    def sync(self) -> None:
        """A checkpoint must never be ahead of the metrics that survive a power cut."""
        if self._run.metrics.exists():
            with explain_write_errors(self._run.metrics):
                sync_file(self._run.metrics)

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


def check_metrics(run: RunFolder, counters: Counters) -> int:
    """Warn if the lines before a checkpoint are not those written, and return their checksum."""
    found = leading_crc32(run.metrics, counters.metrics_bytes)
    size = run.metrics.stat().st_size if run.metrics.exists() else 0
    if size < counters.metrics_bytes:
        log.warning("%s has lost lines, which cannot be recovered.", run.metrics)
    elif counters.metrics_crc32 != found:
        log.warning("%s is damaged or was edited. Training does not depend on it.", run.metrics)
    return found


def check_finished_metrics(run: RunFolder, counters: Counters) -> None:
    """Also check the last line, if it is known: that of a pause is not in the checkpoint."""
    if "val_loss" in (counters.last_record or {}):
        line = _as_line(counters.last_record or {})
        counters = dataclasses.replace(
            counters,
            metrics_bytes=counters.metrics_bytes + len(line),
            metrics_crc32=zlib.crc32(line, counters.metrics_crc32),
        )
    check_metrics(run, counters)


def _as_line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"


def leading_crc32(path: Path, size: int) -> int:
    checksum = 0
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        while chunk := file.read(min(1 << 20, size - file.tell())):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _append(path: Path, record: Mapping[str, Any]) -> bytes:
    line = _as_line(record)
    with explain_write_errors(path), path.open("ab") as file:
        file.write(line)
    return line


def _cut_to_whole_lines(path: Path, limit: int | None = None) -> int:
    with explain_write_errors(path), path.open("ab+") as file:
        end = file.tell() if limit is None else min(file.tell(), limit)
        start = file.seek(max(0, end - (1 << 16)))
        return file.truncate(start + file.read(end - start).rfind(b"\n") + 1)


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


class Status:
    """The live line: step, loss, validation, speed and time left."""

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
        interval = max(1.0, counters.training_seconds / 500)
        if counters.training_seconds - self._marked_seconds >= interval:
            self._mark_speed(self._metrics_log)

        each = (counters.seconds - self._first_seconds) / max(1, counters.step - self._first_step)
        if plan.steps is not None:
            done, left = counters.step / plan.steps, (plan.steps - counters.step) * each
        else:
            assert plan.time is not None
            done, left = counters.position / plan.stages[-1].end, plan.time - counters.seconds
            if plan.most_steps is not None:
                left = min(left, (plan.most_steps - counters.step) * each)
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
