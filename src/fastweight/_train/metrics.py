"""What a run writes as it goes: metrics.jsonl, events.jsonl and, if asked, TensorBoard."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fastweight._errors import InputError
from fastweight._files import explain_write_errors, sync_file
from fastweight._progress import log
from fastweight._storage.run_folder import RunFolder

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
            except (ValueError, TypeError):
                log.warning("Line %d of %s is damaged and was left out.", number, path)


def require_tensorboard() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs a package: pip install tensorboard") from error
    return SummaryWriter


class MetricsLog:
    """Only rank 0 has one."""

    def __init__(self, run: RunFolder, step: int, tensorboard: bool) -> None:
        self._run = run
        self._board = None
        if tensorboard:  # purge_step hides whatever an earlier attempt logged beyond this step.
            self._board = require_tensorboard()(run.path / "tensorboard", purge_step=step + 1)

    def rewind(self, size: int, last_record: Mapping[str, Any] | None) -> None:
        """Take the metrics back to a checkpoint, since the steps after it will be taken again."""
        kept = _cut_to_whole_lines(self._run.metrics, size)
        if kept < size:
            log.warning("%s has lost lines, which cannot be recovered.", self._run.metrics)
        _cut_to_whole_lines(self._run.events)
        if last_record is not None:
            _append(self._run.metrics, last_record)

    def record(self, record: Mapping[str, Any]) -> int:
        """Add a step's line, and return where in the file it starts."""
        if self._board is not None:
            for name in _CHARTED:
                if record.get(name) is not None:
                    self._board.add_scalar(name, record[name], record["step"])
        return _append(self._run.metrics, record)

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


def _append(path: Path, record: Mapping[str, Any]) -> int:
    with explain_write_errors(path), path.open("ab") as file:
        start = file.tell()
        file.write(json.dumps(record, allow_nan=False).encode() + b"\n")
        return start


def _cut_to_whole_lines(path: Path, limit: int | None = None) -> int:
    with explain_write_errors(path), path.open("ab+") as file:
        end = file.tell() if limit is None else min(file.tell(), limit)
        start = file.seek(max(0, end - (1 << 16)))
        return file.truncate(start + file.read(end - start).rfind(b"\n") + 1)
