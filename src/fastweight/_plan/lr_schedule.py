"""The learning rate at each position of a run, as a share of its peak.

A position counts steps. In a run that ends by the clock it is a fraction of the planned steps,
and moves with the time used.
"""

from fastweight._optim import schedules
from fastweight._optim.schedules import Schedule
from fastweight._plan.plan import Plan, Stage

_COSINE_FLOOR = 0.1
_STEP_DROPS = 4


def _shape(plan: Plan, end: float) -> Schedule:
    if plan.schedule == "constant":
        return schedules.step_decay(1.0, 1.0, end, plan.warmup)
    if plan.schedule == "cosine":
        return schedules.cosine(1.0, _COSINE_FLOOR, end, plan.warmup)
    if plan.schedule == "step":
        return schedules.step_decay(1.0, 0.5, (end - plan.warmup) / _STEP_DROPS, plan.warmup)
    decay = min(plan.decay_share * end, end - plan.warmup)
    return schedules.warmup_hold_decay(1.0, end, plan.warmup, decay)


def ramp_length(stage: Stage) -> float:
    """How long an extension takes to bring the rate over to its new schedule."""
    return max(10.0, (stage.end - stage.start) / 10)


def _extended(before: Schedule, after: Schedule, stage: Stage) -> Schedule:
    last = before(max(0.0, stage.start - 1))

    def share(position: float) -> float:
        if position < stage.start:
            return before(position)
        blend = min(1.0, (position - stage.start + 1) / ramp_length(stage))
        return after(position) if blend == 1 else last + blend * (after(position) - last)

    return share


def rate_share(plan: Plan) -> Schedule:
    share = _shape(plan, plan.stages[0].end)
    for stage in plan.stages[1:]:
        share = _extended(share, _shape(plan, stage.end), stage)
    return share


def may_stop_early(plan: Plan, position: float) -> bool:
    """A plateau at the full rate says little about where the decay will lead."""
    stage = plan.stages[-1]
    if position < max(plan.warmup, stage.start + ramp_length(stage) if stage.start else 0):
        return False
    return plan.schedule == "constant" or _shape(plan, stage.end)(position) <= 0.5
