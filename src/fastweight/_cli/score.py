"""`fastweight score`, which finds the lines that surprise a model."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from fastweight._cli import flags
from fastweight._cli.terminal import JsonFlag
from fastweight._errors import InputError
from fastweight._files import expand_home, write_atomic
from fastweight._progress import SILENT, log
from fastweight._report.html_file import check_destination

if TYPE_CHECKING:
    from fastweight._inference.scoring.lines import FileScore, ShadedLine

GATE_STATUS = 3
_SHOWN_BY_DEFAULT = 20
_CLASHES = (
    ("--all", "gives every line", ("--top",)),
    ("--jsonl", "gives every line as it comes", ("--json", "--top")),
    ("--alerts", "gives each new kind as it comes", ("--json", "--top", "--all")),
)


def score(
    model: Path,
    /,
    *paths: flags.InputPath,
    top: int | None = None,
    in_order: Annotated[bool, Parameter(name="--all")] = False,
    fail_above: str | None = None,
    html: Path | None = None,
    is_log: Annotated[bool, Parameter(name="--log")] = False,
    alerts: bool = False,
    normal: flags.Repeatable = (),
    json: JsonFlag = False,
    jsonl: bool = False,
    using: flags.ModelFlags = flags.DEFAULT_MODEL,
    reading: flags.ReadingFlags = flags.DEFAULT_READING,
) -> int:
    """Rank files and lines by how much they surprise a model, in bits per byte.

    Args:
        model: A run folder, a model folder or an Axiom .bin file.
        paths: Files and folders, or - for standard input, whose lines are shown as they arrive.
        top: How many files and lines to rank; 0 is all. The default is 20, or all with --json.
        in_order: Give every line in order, rather than a ranking.
        fail_above: Exit with status 3 if a line has more bits per byte than this number, or than
            a percentile of the run's validation lines, such as p99.9.
        html: Also write a heat map to this file.
        is_log: For logs: find the lines of a kind that the model was not trained on.
        alerts: For logs: print each new kind once, and then its count at intervals.
        normal: For logs: a file of more normal lines, read again if it changes. May be repeated.
        json: Print the result as one JSON object.
        jsonl: Print each line's result as a JSON object as soon as it is scored.
    """
    given = {"--all": in_order, "--json": json, "--jsonl": jsonl, "--alerts": alerts}
    _check_layout(top, given | {"--top": top is not None})
    threshold, is_percentile = _parse_limit(fail_above)
    if html:
        check_destination(html, "--html")

    from fastweight._api.sources import Sources
    from fastweight._cli import score_layouts as layouts
    from fastweight._inference.scoring.lines import Ranking, ShadedLine
    from fastweight._logs.ranking import KindRanking
    from fastweight._report.heat_map import HeatMap

    is_log = is_log or alerts or bool(normal)
    sources = Sources(paths, None, reading.keywords(), output=html, is_log=is_log)
    as_read = not json and (in_order or jsonl or alerts or (sources.live and top is None))
    loaded = using.load(model, SILENT if as_read else None, only_scores=True)
    if threshold is not None and is_percentile:
        threshold = (
            0.0 if normal else loaded.calibrate(threshold, adapt=using.adaptation, log=is_log)
        )
        if not is_log:
            log.info("%s of the validation lines is %.2f bits per byte.", fail_above, threshold)
    if is_log:
        normal_paths = [expand_home(path) for path in normal]
        results = loaded._watch(sources, using.adaptation, normal_paths, threshold or 0.0)
    else:
        results = loaded._score(sources, using.adaptation)
    is_just_rotated = is_log and all(os.path.isfile(x) and not os.path.getsize(x) for x in paths)
    if is_just_rotated or (paths == ("-",) and (is_log or threshold is not None)):
        results = _unless_empty(results)

    shown = _SHOWN_BY_DEFAULT if top is None and not json else top
    ranking = (KindRanking if is_log else Ranking)(shown, threshold)
    heat_map = HeatMap(ranking)
    layout: contextlib.AbstractContextManager[layouts.ShowLine]
    if alerts:
        layout = layouts.alerts(ranking, jsonl)
    elif as_read:
        layout = layouts.as_read(ranking, jsonl, only_above=not in_order and threshold is not None)
    elif json:
        layout = layouts.one_object(ranking, in_order, loaded.recall, sources.skipped)
    else:
        layout = layouts.ranked(ranking)
    with layout as show:
        for result in results:
            ranking.add(result)
            if isinstance(result, ShadedLine):
                show(result)
                if html:
                    heat_map.add(result)
        if html:
            write_atomic(html, heat_map.page().encode(), is_private=True)
            log.info("Wrote %s.", html)
    return GATE_STATUS if threshold is not None and ranking.lines_above else 0


def _check_layout(top: int | None, given: dict[str, bool]) -> None:
    if top is not None and top < 0:
        raise InputError(f"--top must be 0 (all) or more, not {top}.")
    for flag, effect, others in _CLASHES:
        for other in others:
            if given[flag] and given[other]:
                raise InputError(f"{flag} {effect}. Leave out {other}.")


def _unless_empty(
    results: Iterator["ShadedLine | FileScore"],
) -> Iterator["ShadedLine | FileScore"]:
    """A diff with no changes has no line above the limit, so it passes the gate."""
    from fastweight._inference.scoring.evaluation import NoTextError

    try:
        yield from results
    except NoTextError:
        log.info("There is no text to score.")


def _parse_limit(text: str | None) -> tuple[float | None, bool]:
    if text is None:
        return None, False
    is_percentile = text.startswith(("p", "P"))
    try:
        number = float(text[is_percentile:])
    except ValueError:
        number = math.nan
    if not 0 <= number <= (100 if is_percentile else sys.float_info.max):
        raise InputError(
            f"--fail-above takes bits per byte, such as 4.5, or a percentile up to 100, such as "
            f"p99.9, not {text!r}."
        )
    return number, is_percentile
