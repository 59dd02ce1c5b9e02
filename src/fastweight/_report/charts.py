"""Which charts a report has."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fastweight._report.history import RunFacts, Values
from fastweight._report.plot import COLOURS, GUIDE, RESUMED, SKIPPED, Chart, Curve, Marks

Series = Callable[[RunFacts], tuple[Values, Values]]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _by_step(column: str) -> Series:
    return lambda run: (run.history.metrics["step"], run.history.metrics[column])


def _training_bits(run: RunFacts) -> tuple[Values, Values]:
    steps, nats = _by_step("loss")(run)
    return steps, nats / run.bytes_per_token / math.log(2)


def _validation_by_time(run: RunFacts) -> tuple[Values, Values]:
    steps, bits = _by_step("val_bits_per_byte")(run)
    speed = run.history.speed
    known_steps, seconds = np.append(0, speed["step"]), np.append(0, speed["seconds"])
    return np.interp(steps, known_steps, seconds, right=np.nan), bits


def _speed(run: RunFacts) -> tuple[Values, Values]:
    return run.history.speed["step"], run.history.speed["tokens_per_second"]


def choose_charts(runs: Sequence[RunFacts]) -> list[Chart]:
    """Those that have something to show."""

    def each(series: Series, dots: bool = False) -> list[Curve]:
        return [Curve("", colour(index), *series(run), dots) for index, run in enumerate(runs)]

    marks: list[Marks] = []
    if len(runs) == 1:
        (run,) = runs
        marks.append(Marks("resumed", RESUMED, run.history.resumed_steps()))
        marks.append(Marks("skipped", SKIPPED, run.history.skipped_steps()))
        curves = [
            Curve("training", colour(0), *_by_step("loss")(run)),
            Curve("validation", colour(1), *_by_step("val_loss")(run), dots=True),
        ]
        if run.plan and run.plan.recall == "corpus":
            alone = _by_step("val_loss_without_corpus")(run)
            curves.append(
                Curve("validation, recalling only the document", colour(2), *alone, dots=True)
            )
        charts = [Chart("Loss", "nats per token", curves, marks, wide=True)]
    else:  # Tokens differ between tokenizers, and bytes do not.
        unit, by_step = "bits per byte", each(_by_step("val_bits_per_byte"), dots=True)
        by_time = each(_validation_by_time, dots=True)
        charts = [
            Chart("Validation loss by time", unit, by_time, x_label="seconds", wide=True),
            Chart("Validation loss", unit, by_step),
            Chart("Training loss", unit, each(_training_bits)),
        ]
    windows = np.array([run.plan.window for run in runs if run.plan], dtype=np.float64)
    charts += [
        Chart(
            "Loss by position",
            "bits per byte",
            each(lambda run: run.by_position, dots=True),
            [Marks("training window", GUIDE, windows)],
            x_label="tokens into the document",
            log_x=True,
        ),
        Chart("Learning rate", "", each(_by_step("lr")), marks, from_zero=True),
        Chart("Gradient norm", "", each(_by_step("grad_norm")), marks, from_zero=True),
        Chart("Speed", "tokens per second", each(_speed), marks, from_zero=True),
    ]
    return [chart for chart in charts if any(len(curve.points()[0]) for curve in chart.curves)]
