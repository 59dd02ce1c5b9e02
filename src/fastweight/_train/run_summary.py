"""Where a run stands, from what it has stored."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

from fastweight._errors import DamagedFileError
from fastweight._plan.counters import Counters
from fastweight._plan.run_file import RunFile
from fastweight._storage.checkpoint_folder import Checkpoint
from fastweight._storage.checkpoint_store import CheckpointStore
from fastweight._storage.run_folder import RunFolder
from fastweight._train.train_step import update_counts
from fastweight._train.training_state import read_counters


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


def latest_checkpoint(run: RunFolder) -> Checkpoint | None:
    """None only if training has not begun."""
    way_on = (
        "To go on from its best model: "
        f"fastweight train CORPUS --out NEW --init-from {shlex.quote(str(run.path))}"
    )
    try:
        checkpoint = CheckpointStore(run.checkpoints).load_latest()
    except DamagedFileError as error:
        raise DamagedFileError(f"{error} {way_on}" if run.best.exists() else error) from None
    if checkpoint is None and (run.metrics.exists() or run.best.exists()):
        raise DamagedFileError(
            f"{run.path} has been trained, but {run.checkpoints} holds no checkpoint. Restore one "
            f"from a copy. {way_on if run.best.exists() else 'Or choose a new --out.'}"
        )
    return checkpoint


def describe_run(run: RunFolder) -> dict[str, Any]:
    """As of the newest whole checkpoint."""
    plan = RunFile.read(run).plan
    checkpoint = latest_checkpoint(run)
    counters = Counters() if checkpoint is None else read_counters(checkpoint)
    scaler = {} if checkpoint is None else checkpoint.state["scaler"]
    best_step, best_loss = counters.best()
    return {
        "step": counters.step,
        "parameters": plan and plan.parameters,
        "recall": plan and plan.recall,
        "best_step": best_step,
        "best_loss": best_loss,
        "best_loss_without_corpus": counters.best_loss_without_corpus(),
        "stop_reason": counters.stop_reason,
        "tokens": counters.tokens,
        "seconds": counters.seconds,
        "tokens_per_second": counters.tokens_per_second(),
        "loss_scale": scaler.get("factor"),
        **update_counts(scaler.get("successful", 0), scaler.get("overflowed", 0)),
        "settings": plan and plan.to_json(),
    }
