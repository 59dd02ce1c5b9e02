"""A report's charts, as inline SVG. They hold only numbers: the page adds names and legends."""

import dataclasses
import io
import math
import re
from collections.abc import Callable, Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from fastweight._report.history import RunFacts, Values

Series = Callable[[RunFacts], tuple[Values, Values]]
MOST_POINTS = 300
COLOURS = ("#3b76e8", "#e8710a", "#12a37f", "#c2479c", "#8a63e6", "#b39400", "#0ea5c6", "#8c6d52")
RESUMED, SKIPPED, GUIDE = "#8b93a3", "#e5484d", "#8b93a3"

_INK = "#010101"  # Swapped for the page's text colour, which follows the dark mode.
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "text.color": _INK,
    "axes.labelcolor": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.xmargin": 0.015,
    "grid.color": GUIDE,
    "grid.alpha": 0.22,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}


@dataclasses.dataclass(frozen=True)
class Curve:
    label: str
    colour: str
    x: Values
    y: Values
    dots: bool = False

    def points(self) -> tuple[Values, Values]:
        known = np.isfinite(self.x) & np.isfinite(self.y)
        return self.x[known], self.y[known]


@dataclasses.dataclass(frozen=True)
class Marks:
    """Vertical lines."""

    label: str
    colour: str
    x: Values


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    curves: Sequence[Curve]
    marks: Sequence[Marks] = ()
    x_label: str = "step"
    log_x: bool = False
    from_zero: bool = False
    wide: bool = False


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


def short_number(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e15:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.4g}"


def condense(x: Values, y: Values) -> tuple[Values, Values, Values, Values]:
    """Group neighbours, giving each group's place, mean, lowest and highest. Spikes survive."""
    starts = np.arange(0, len(x), -(-len(x) // MOST_POINTS))
    sizes = np.diff(starts, append=len(x))
    places, means = np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes
    return places, means, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)


def draw(chart: Chart) -> str:
    width, height = (11.4, 3.1) if chart.wide else (5.5, 2.1)
    salt = f"{chart.title} {width}"
    # Starting from the defaults shuts out the user's matplotlibrc. The salt keeps ids apart.
    with matplotlib.style.context(["default", _STYLE, {"svg.hashsalt": salt}]):
        figure = Figure((width, height))
        box = (0.55 / width, 0.45 / height, 1 - 0.7 / width, 1 - 0.55 / height)
        _fill(figure.add_axes(box), chart)
        svg = io.StringIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", transparent=True, metadata=no_metadata)
    markup = svg.getvalue()[svg.getvalue().index("<svg") :].replace(_INK, "currentColor")
    return re.sub(r'(?<=<g) id="[^"]*"|font-family: [^;"]*;?', "", markup)


def _fill(axes: Axes, chart: Chart) -> None:
    for curve in chart.curves:
        if not len(curve.points()[0]):
            continue
        x, mean, low, high = condense(*curve.points())
        if (low < high).any():
            axes.fill_between(x, low, high, color=curve.colour, alpha=0.18, linewidth=0)
        marker = "o" if len(x) == 1 or (curve.dots and len(x) <= 60) else ""
        axes.plot(x, mean, color=curve.colour, linewidth=1.4, marker=marker, markersize=4)
    for marks in chart.marks:
        if len(marks.x):
            # One line for all that would fall on the same few pixels.
            _, firsts = np.unique(marks.x * MOST_POINTS // max(1, marks.x.max()), return_index=True)
            style = {"colors": marks.colour, "linewidth": 1, "linestyles": "dashed", "zorder": 1}
            axes.vlines(marks.x[firsts], 0, 1, transform=axes.get_xaxis_transform(), **style)  # type: ignore[arg-type]
    if chart.log_x:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter("{x:,.0f}")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: short_number(value)))
    if chart.from_zero:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: short_number(value)))
    axes.set_xlabel(chart.x_label)
