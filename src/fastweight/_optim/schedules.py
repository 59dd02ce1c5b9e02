"""Learning-rate schedules, as plain functions of the step. Steps count from 0, and may be
fractional. Having no state, a schedule resumes wherever the step does."""

import math
from collections.abc import Callable

from fastweight._optim.checks import check_number

Schedule = Callable[[float], float]


def constant(rate: float) -> Schedule:
    """The same rate at every step."""
    check_number("rate", rate, at_least=0)
    return lambda step: rate


def linear_warmup(start: float, end: float, warmup: float) -> Schedule:
    """A straight line from `start` at step 0 to `end` at step `warmup`, then `end`."""
    check_number("start", start, at_least=0)
    check_number("end", end, at_least=0)
    check_number("warmup", warmup, at_least=0)
    return lambda step: start + (end - start) * step / warmup if step < warmup else end


def cosine(maximum: float, minimum: float, steps: float, warmup: float = 0) -> Schedule:
    """Half a cosine from `maximum` at step `warmup` to `minimum` at `steps`, then `minimum`."""
    check_number("maximum", maximum, at_least=0)
    check_number("minimum", minimum, at_least=0, at_most=maximum)
    check_number("steps", steps, above=0)
    check_number("warmup", warmup, at_least=0, below=steps)

    def decayed(step: float) -> float:
        progress = min(1.0, (step - warmup) / (steps - warmup))
        return minimum + (maximum - minimum) * (1 + math.cos(math.pi * progress)) / 2

    return _after_warmup(maximum, warmup, decayed)


def step_decay(rate: float, factor: float, interval: float, warmup: float = 0) -> Schedule:
    """`rate`, multiplied by `factor` every `interval` steps after the warm-up."""
    check_number("rate", rate, at_least=0)
    check_number("factor", factor, above=0, at_most=1)
    check_number("interval", interval, above=0)
    check_number("warmup", warmup, at_least=0)
    return _after_warmup(rate, warmup, lambda step: rate * factor ** ((step - warmup) // interval))


def warmup_hold_decay(
    rate: float, steps: float, warmup: float, decay: float, minimum: float = 0
) -> Schedule:
    """`rate`, falling in a straight line to `minimum` over the last `decay` of `steps` steps."""
    check_number("rate", rate, at_least=0)
    check_number("minimum", minimum, at_least=0, at_most=rate)
    check_number("steps", steps, above=0)
    check_number("warmup", warmup, at_least=0)
    check_number("decay", decay, at_least=0)
    # Shares of a run, such as 0.3 * steps and 0.7 * steps, can add up to a hair more than it.
    if not math.isclose(warmup + decay, steps):
        check_number("warmup + decay", warmup + decay, at_most=steps)

    def decayed(step: float) -> float:
        left = steps - step
        if left <= 0:
            return minimum
        return rate if left >= decay else minimum + (rate - minimum) * left / decay

    return _after_warmup(rate, warmup, decayed)


def _after_warmup(rate: float, warmup: float, schedule: Schedule) -> Schedule:
    # Counting from 1 keeps the first step from being wasted at a rate of zero.
    return lambda step: rate * min(1.0, (step + 1) / warmup) if step < warmup else schedule(step)
