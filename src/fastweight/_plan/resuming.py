"""What a command may change about a run that has begun."""

import dataclasses
import math
import os
from typing import Any

from fastweight._config import LENGTHS, Settings, flag
from fastweight._errors import InputError
from fastweight._plan.counters import Counters
from fastweight._plan.plan import Plan, Stage, ramp_length, rate_share
from fastweight._progress import log

# These follow the machine, or say when to look and when to stop. The rest make the run what it is.
CHANGEABLE = (
    *("device", "parallel", "precision", "loss_scaling", "micro_batch", "memory_budget"),
    *("eval_every", "checkpoint_every", "keep_checkpoints", "patience", "min_improvement"),
    *("compile", "tensorboard"),
)


def revise(plan: Plan, settings: Settings) -> Plan:
    """The stored plan with the changes that are allowed. Any other difference is refused."""
    given = settings.given()
    stored = plan.to_json() | vars(plan.shape)
    free = {*CHANGEABLE, *LENGTHS, "stop_after", "rank_timeout", *settings.given("Data")}
    if conflicts := [
        f"{flag(name)} {given[name]}, but {_spell(stored.get(name))}"
        for name in sorted(given.keys() - free)
        if not _is_same(name, given[name], stored.get(name))
    ]:
        raise InputError(
            f"This run has begun with other settings. You gave {'; '.join(conflicts)}. "
            "Leave that out to go on, or choose a new --out."
        )
    return dataclasses.replace(plan, **{name: given[name] for name in CHANGEABLE if name in given})


def _is_same(name: str, given: Any, stored: Any) -> bool:
    if name == "init_from" and stored is not None:
        return os.path.abspath(given) == os.path.abspath(stored)
    return bool(given == stored)


def _spell(value: object) -> str:
    return "it began without that" if value is None else f"it has {value}"


def extend(plan: Plan, settings: Settings, counters: Counters, windows: int) -> Plan:
    """The plan with the length that `settings` asks for, which may not be a shorter one."""
    name = next((name for name in LENGTHS if getattr(settings, name) is not None), None)
    if name in ("steps", "epochs"):
        plan = dataclasses.replace(plan, stops_if_overfit=False)
    if name is None or getattr(settings, name) == getattr(plan, name):
        return plan
    if name == "time" and plan.most_steps is not None and counters.step >= plan.most_steps:
        return plan
    if counters.stop_reason == "diverged" and counters.steps_astray:
        raise InputError("This run has diverged. Choose a new --out, and a lower --lr.")
    samples, steps = None, settings.steps
    if settings.epochs is not None:
        samples = math.ceil(settings.epochs * windows)
        steps = counters.step + math.ceil((samples - counters.samples) / plan.batch_size)
    if steps is not None:
        is_cut_short = counters.stop_reason == "overfit"
        is_longer = steps > counters.step and (is_cut_short or steps >= (plan.steps or 0))
        to_go = float(steps - counters.step)
        # A timed run has no steps to compare with, but was never meant to end in its warm-up.
        if plan.time is not None and counters.position + to_go <= plan.warmup:
            is_longer = False
    else:
        assert settings.time is not None
        is_longer = settings.time > max(counters.seconds, plan.time or 0)
        pace = counters.position / counters.seconds if counters.step else 1.0
        to_go = max(plan.warmup + 1, (settings.time - counters.seconds) * pace)
    if not is_longer:
        planned = f"{plan.steps:,} steps" if plan.time is None else f"{plan.time:g} s"
        raise InputError(
            f"{flag(name)} {getattr(settings, name):.15g} would shorten this run, which is "
            f"planned for {planned} and has done {counters.step:,} steps in "
            f"{counters.seconds:.0f} s. Leave it out to go on, pause with --stop-after, or choose "
            "a new --out."
        )
    stage = Stage(counters.position, counters.position + to_go)
    longer = dataclasses.replace(
        plan,
        stages=(*plan.stages, stage),
        steps=steps,
        epochs=settings.epochs,
        time=settings.time,
        samples=samples,
        most_steps=plan.most_steps if name == "time" else None,
    )
    share, ramp = rate_share(longer), min(to_go, ramp_length(stage))
    log.info(
        "Extending the run. Over about %d steps the rate moves smoothly from %.2g to %.2g, "
        "and then follows the %s schedule of the longer run.",
        ramp,
        plan.lr * share(max(0.0, stage.start - 1)),
        plan.lr * share(stage.start + ramp - 1),
        plan.schedule,
    )
    return longer
