"""When a run is over: it has reached its length, has diverged, or only memorises its text."""

from typing import Any

from fastweight._plan.counters import Counters
from fastweight._plan.plan import Plan

MOST_STEPS_ASTRAY = 25
"""In a row. A spike of the loss is over sooner."""
MOST_SKIPS_IN_A_ROW = 25
"""Enough for a dynamic loss scale to fall from its highest to its lowest."""
_ASTRAY, _OVERFIT, _UNTRAINED = 2.0, 1.1, 1.1
_FEWEST_REPEATS, _STEPS_OF_A_TRIAL = 3, 10


def hopeless_loss(plan: Plan, counters: Counters) -> float:
    """A model that is fine-tuned on foreign text begins worse than guessing, and still learns."""
    return _ASTRAY * max(plan.guessing_loss, counters.first_loss or 0)


def useless_loss(plan: Plan) -> float:
    """An untrained model is a little worse than guessing, and a trial of a few steps may be too."""
    return plan.guessing_loss * (_UNTRAINED if plan.stages[-1].end < _STEPS_OF_A_TRIAL else 1)


def note_loss(plan: Plan, counters: Counters, loss: float) -> None:
    """Takes each step's training loss, if it is finite."""
    if counters.first_loss is None:
        counters.first_loss = loss
    counters.steps_astray = counters.steps_astray + 1 if loss > hopeless_loss(plan, counters) else 0


def has_ended_badly(plan: Plan, counters: Counters) -> bool:
    """For a run that is over: whether it has no model to keep, or has lost what it had learned."""
    record = counters.last_record or {}
    losses = record.get("loss"), record.get("val_loss")
    is_guessing = all(loss is None or loss >= useless_loss(plan) for loss in losses)
    return is_guessing or counters.best_step is None


def is_overfit(counters: Counters) -> bool:
    """Whether the step just evaluated is well past the best one, though it fits its own batch."""
    record: dict[str, Any] = counters.last_record or {}
    loss, validation, best = record.get("loss"), record.get("val_loss"), counters.best_loss
    if loss is None or validation is None or best is None or record["step"] != counters.step:
        return False
    return bool(record["epoch"] >= _FEWEST_REPEATS and loss < best and validation > _OVERFIT * best)


def final_reason(plan: Plan, counters: Counters, stale_evaluations: int) -> str | None:
    """Why the run is over, or None if it is not."""
    if counters.steps_astray >= MOST_STEPS_ASTRAY:
        return "diverged"
    # Replaying an extended run fills the batch that was its last, so it may need a step less.
    if plan.samples is not None and counters.samples >= plan.samples:
        return "epochs"
    if plan.steps is not None and counters.step >= plan.steps:
        return "steps" if plan.epochs is None else "epochs"
    if plan.most_steps is not None and counters.step >= plan.most_steps:
        return "epochs"
    if plan.steps is None and counters.position >= plan.stages[-1].end:
        return "time"
    if counters.stages < len(plan.stages):
        return None
    if 0 < plan.patience <= stale_evaluations:
        return "patience"
    return "overfit" if plan.stops_if_overfit and is_overfit(counters) else None
