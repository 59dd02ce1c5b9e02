"""What a run writes as it goes: metrics.jsonl, events.jsonl and, if asked, TensorBoard."""

import contextlib
import dataclasses
import json
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastweight._errors import InputError
from fastweight._files import explain_write_errors, sync_file
from fastweight._plan.counters import Counters
from fastweight._progress import log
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
