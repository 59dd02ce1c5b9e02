"""One self-contained HTML page about a run, or comparing several."""

import dataclasses
import html
import math
import operator
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import Any

import numpy as np

from fastweight._report.charts import Chart, choose_charts, colour, draw, short_number
from fastweight._report.history import RunFacts
from fastweight._report.html_file import head
from fastweight._train.metrics import format_duration

_MOST_LISTED = 20
_YEAR_3000 = 32_503_680_000  # Windows has no later dates.
_ENDINGS = {
    "steps": "Finished its steps",
    "epochs": "Finished its epochs",
    "time": "Finished its time",
    "patience": "Stopped early, no longer improving",
    "stop_after": "Paused by --stop-after",
    "overfit": "Stopped early, memorising its text",
    "diverged": "Diverged",
    "non_finite": "Diverged",
}


def render(runs: Sequence[RunFacts]) -> str:
    single = len(runs) == 1
    title = _text(runs[0].name) if single else f"{len(runs)} runs compared"
    style = resources.files("fastweight._report").joinpath("report.css").read_text("utf-8")
    parts = [
        head(title, style),
        f"<header><h1>{title}</h1><p>{_text(_subtitle(runs))}</p></header>",
        *(f'<p class="card notice">{_text(notice)}</p>' for notice in _notices(runs)),
        _tiles(runs[0]) if single else _overview(runs),
        _grid(map(_figure, choose_charts(runs))),
        *_samples(runs),
        *_settings(runs),
        *(part for run in runs for part in _history(run, single)),
        "</html>\n",
    ]
    return "\n".join(parts)


def _text(value: object) -> str:
    """Markup stays text, and invisible characters are spelled out."""
    visible = (c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in str(value))
    return html.escape("".join(visible))


def _shown(value: float, style: str = ",.0f") -> str:
    return "–" if math.isnan(value) else format(value, style)


def _date(seconds: float) -> str:
    if not 0 <= seconds < _YEAR_3000:
        return "–"
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))


def _grid(cards: Iterable[str]) -> str:
    return f'<div class="grid">{"".join(cards)}</div>'


def _table(head: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML. On a narrow screen each goes on a line of its own, beside its heading."""
    cells = [f'<td data-heading="{re.sub("<[^>]*>", "", each)}">' for each in head]
    lines = ["<tr><th>" + "<th>".join(head)]
    lines += ["<tr>" + "".join(map(operator.add, cells, row)) for row in rows]
    return f'<div class="card"><table>{"".join(lines)}</table></div>'


def _key(label: str, ink: str, line: str = "solid") -> str:
    return f'<span class="key {line}" style="color: {ink}"></span>{_text(label)}'


def _run_keys(runs: Sequence[RunFacts]) -> list[str]:
    return [_key(run.name, colour(index)) for index, run in enumerate(runs)]


def _ending(reason: str | None, otherwise: str) -> str:
    return otherwise if reason is None else _ENDINGS.get(reason, f"Paused by {reason}")


def _status(run: RunFacts) -> str:
    if attempts := run.history.attempts:
        return _ending(attempts[-1].stop_reason, "Running, or killed")
    return "Its events are missing" if run.history.last("step") else "Training has not begun"


def _subtitle(runs: Sequence[RunFacts]) -> str:
    if len(runs) > 1:
        return "Losses are in bits per byte, which does not depend on the tokenizer."
    if (plan := runs[0].plan) is None:
        return _status(runs[0])
    return (
        f"{_status(runs[0])} · {plan.network_label}, "
        f"vocabulary {plan.shape.vocab_size:,} · recall {plan.recall} · "
        f"{plan.optimizer}, batches of {plan.batch_size}×{plan.window} tokens"
    )


def _notices(runs: Sequence[RunFacts]) -> Iterator[str]:
    if len({run.validation_text for run in runs} - {None}) > 1:
        yield "These runs have different validation text, so their losses do not rank them."
    for run in runs:
        yield from (notice if len(runs) == 1 else f"{run.name}: {notice}" for notice in run.notices)


def _headlines(run: RunFacts) -> dict[str, tuple[str, str]]:
    """Each figure by name, with a remark."""
    history, plan = run.history, run.plan
    seconds, speeds = (
        values[~np.isnan(values)]
        for values in (history.speed["seconds"], history.speed["tokens_per_second"])
    )
    return {
        "Best bits per byte": (
            _shown(history.best("val_bits_per_byte"), ".3f"),
            f"validation, step {_shown(history.best('step'))}",
        ),
        "Steps": (
            _shown(history.last("step")) + (f" / {plan.steps:,}" if plan and plan.steps else ""),
            f"{len(history.skipped_steps()):,} skipped",
        ),
        "Tokens": (short_number(history.last("tokens")), "trained on"),
        "Time": (
            format_duration(seconds.max()) if len(seconds) else "–",
            f"{len(history.resumed_steps()):,} × resumed",
        ),
        "Tokens per second": (
            _shown(float(np.median(speeds)) if len(speeds) else math.nan),
            "median",
        ),
        "Parameters": (short_number(plan.parameters) if plan else "–", "trainable"),
    }


def _tiles(run: RunFacts) -> str:
    tiles = (
        f'<div class="card"><dt>{name}<dd>{figure}<small>{remark}</small></div>'
        for name, (figure, remark) in _headlines(run).items()
    )
    return f'<dl class="grid tiles">{"".join(tiles)}</dl>'


def _overview(runs: Sequence[RunFacts]) -> str:
    rows = (
        [key, *(figure for figure, _ in _headlines(run).values()), _text(_status(run))]
        for key, run in zip(_run_keys(runs), runs, strict=True)
    )
    return _table(["Run", *_headlines(runs[0]), "Status"], rows)


def _figure(chart: Chart) -> str:
    keys = [_key(curve.label, curve.colour) for curve in chart.curves if curve.label]
    keys += [_key(marks.label, marks.colour, "dashed") for marks in chart.marks if len(marks.x)]
    legend = "".join(f"<small>{key}</small>" for key in keys)
    # A wide chart is drawn again for narrow screens, where its labels would be too small.
    forms = [chart, dataclasses.replace(chart, wide=False)] if chart.wide else [chart]
    return (
        f'<figure class="card{" wide" * chart.wide}"><figcaption>{chart.title}'
        f'<small class="unit">{chart.unit}</small>{legend}</figcaption>'
        f"{''.join(map(draw, forms))}</figure>"
    )


def _samples(runs: Sequence[RunFacts]) -> Iterator[str]:
    cards = [
        f'<div class="card">{f"<small>{key}</small>" * (len(runs) > 1)}'
        f'<pre><span class="prompt">{_text(prompt)}</span>{_text(text)}</pre></div>'
        for key, run in zip(_run_keys(runs), runs, strict=True)
        for prompt, text in run.samples
    ]
    if cards:
        recalls = any(run.plan and run.plan.recall == "corpus" for run in runs)
        remark = "The best model continues validation text, in grey."
        yield f"<h2>Samples <small>{remark}{' It can quote its corpus.' * recalls}</small></h2>"
        yield _grid(cards)


def _flat_settings(run: RunFacts) -> dict[str, str]:
    settings: dict[str, Any] = {}
    if run.plan:
        settings = {"arch": None, **vars(run.plan.shape), **run.plan.to_json()}
        of_recall = ("recall_spec", "indexed_tokens", "echo_tokens", "echo_one_in")
        for name in ("shape", "stages", "data", *of_recall):
            settings.pop(name, None)
    return {
        _text(name): _text(f"{value:.6g}" if isinstance(value, float) else value)
        for name, value in (run.reading | settings).items()
        if value not in (None, [], ())
    }


def _settings(runs: Sequence[RunFacts]) -> Iterator[str]:
    each = [_flat_settings(run) for run in runs]
    values = {name: [one.get(name, "–") for one in each] for some in each for name in some}
    differing = [[name, *row] for name, row in values.items() if len(set(row)) > 1]
    if differing:
        yield "<h2>Settings that differ</h2>" + _table(["", *_run_keys(runs)], differing)
    shared = "".join(
        f"<div><span>{name}</span><span>{row[0]}</span></div>"
        for name, row in values.items()
        if len(set(row)) == 1
    )
    if shared:
        yield f"<h2>Settings{' in common' * (len(runs) > 1)}</h2>"
        yield f'<div class="card"><div class="settings">{shared}</div></div>'


def _history(run: RunFacts, single: bool) -> Iterator[str]:
    attempts, skipped = run.history.attempts, run.history.skipped_steps()
    if not attempts:
        return
    yield "<h2>History</h2>" if single else f"<h2>History of {_text(run.name)}</h2>"
    rows = (
        [
            _date(attempt.started),
            _shown(attempt.first_step),
            _shown(attempt.last_step),
            _text(attempt.hardware),
            _text(
                _status(run) if attempt is attempts[-1] else _ending(attempt.stop_reason, "Killed")
            ),
        ]
        for attempt in attempts[-_MOST_LISTED:]
    )
    yield _table(["Started (UTC)", "From step", "Last seen at", "Processes", "Ending"], rows)
    if len(attempts) > _MOST_LISTED:
        yield f"<p>{len(attempts) - _MOST_LISTED:,} earlier starts are not listed.</p>"
    if len(skipped):
        steps = " · ".join(map(_shown, skipped[:_MOST_LISTED]))
        more = f" and {len(skipped) - _MOST_LISTED:,} more" * (len(skipped) > _MOST_LISTED)
        yield f"<p>Steps skipped for a loss or gradient that was not finite: {steps}{more}.</p>"
