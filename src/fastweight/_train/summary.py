"""Where a run stands, from what it has stored."""

import dataclasses
from pathlib import Path
from typing import Any

from fastweight._checkpoint.layout import RunFolder
from fastweight._checkpoint.step_folder import Checkpoint
from fastweight._checkpoint.store import CheckpointStore
from fastweight._errors import InputError
from fastweight._train.run_file import RunFile
from fastweight._train.state import Tally, read_tally
from fastweight._train.step import update_counts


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
    """steps, epochs, time, patience, stop_after, or the name of a signal."""
    tokens_per_second: float
    """Over the run's training steps, leaving out evaluation and saving."""


def latest_checkpoint(run: RunFolder) -> Checkpoint | None:
    """None only if training has not begun."""
    checkpoint = CheckpointStore(run.checkpoints).load_latest()
    if checkpoint is None and (run.metrics.exists() or run.best.exists()):
        raise InputError(
            f"{run.path} has been trained, but {run.checkpoints} holds no checkpoint. Restore one, "
            f"or go on from its best model with a new --out and --init-from {run.path}."
        )
    return checkpoint


def describe_run(run: RunFolder) -> dict[str, Any]:
    """As of the newest whole checkpoint."""
    plan = RunFile.read(run).plan
    checkpoint = latest_checkpoint(run)
    tally = Tally() if checkpoint is None else read_tally(checkpoint)
    scaler = {} if checkpoint is None else checkpoint.state["scaler"]
    best_step, best_loss = tally.best()
    return {
        "step": tally.step,
        "parameters": plan and plan.parameters,
        "best_step": best_step,
        "best_loss": best_loss,
        "stop_reason": tally.stop_reason,
        "tokens": tally.tokens,
        "seconds": tally.seconds,
        "tokens_per_second": tally.tokens_per_second(),
        "loss_scale": scaler.get("factor"),
        **update_counts(scaler.get("successful", 0), scaler.get("overflowed", 0)),
        "settings": plan and plan.to_json(),
    }
