"""`fastweight eval` and `score`, which measure how well a model predicts a text."""

import dataclasses
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from fastweight._cli import flags
from fastweight._cli.terminal import JsonFlag, say, show_json, show_result, show_styled
from fastweight._errors import InputError
from fastweight._escaping import harmless
from fastweight._files import write_atomic
from fastweight._progress import SILENT, log
from fastweight._report.html_file import check_destination
from fastweight._text.wording import counted

if TYPE_CHECKING:
    from fastweight._api.model import Model
    from fastweight._api.sources import Sources
    from fastweight._inference.scoring.evaluation import Evaluation
    from fastweight._inference.scoring.lines import FileScore, Line, Ranking, ShadedLine

GATE_STATUS = 3
_SHOWN_BY_DEFAULT = 20
# Black on ever deeper backgrounds reads well in both light and dark terminals.
_HEAT = ("", "38;5;16;48;5;229", "38;5;16;48;5;221", "38;5;16;48;5;208", "38;5;231;48;5;160")


def evaluate(
    model: Path,
    /,
    *paths: flags.InputPath,
    typing: bool = False,
    cursors: int | None = None,
    min_confidence: flags.MinConfidence = None,
    json: JsonFlag = False,
    using: flags.ModelFlags = flags.DEFAULT_MODEL,
    reading: flags.ReadingFlags = flags.DEFAULT_READING,
) -> None:
    """Measure a model's loss on held-out text, or how much typing it would save.

    Args:
        model: A run folder, a model folder or an Axiom .bin file.
        paths: Files and folders, or - for standard input.
        typing: Replay typing the files, and compare the suggestions with looking up similar lines.
        cursors: With --typing, how many places to try. The default is 2,000.
    """
    from fastweight._api.sources import Sources

    if typing and using.adaptation:
        raise InputError("Suggestions do not adapt. Leave out --adapt with --typing.")
    if not typing and (cursors, min_confidence) != (None, None):
        raise InputError("--cursors and --min-confidence are for --typing. Add that.")
    loaded = using.load(model, only_scores=not typing)
    sources = Sources(paths, None, reading.keywords())
    if typing:
        result, text = _typing(loaded, sources, cursors, min_confidence)
    else:
        result, text = _loss(loaded._evaluate(sources, using.adaptation))
    if json:
        skipped = [dataclasses.asdict(each) for each in sources.skipped]
        show_json(result | {"recall": loaded.recall, "skipped": skipped})
    else:
        show_result(text)


def _loss(total: "Evaluation") -> tuple[dict[str, Any], str]:
    return {"documents": total.documents, **_figures(total)}, (
        f"{total.bits_per_byte:.4f} bits per byte, {total.nats_per_byte:.4f} nats per byte, "
        f"{total.loss:.4f} nats per token\n{total.tokens:,} tokens, {total.bytes:,} bytes, "
        f"{counted(total.documents, 'document')}"
    )


def _typing(
    model: "Model", sources: "Sources", cursors: int | None, min_confidence: float | None
) -> tuple[dict[str, Any], str]:
    from fastweight._api.typing_trial import try_typing

    trial = try_typing(model, sources, cursors, min_confidence)
    result = dataclasses.asdict(trial)
    rows = [" " * 11 + "".join(f"{name:>8}" for name in result["model"])]
    for name in ("model", "line_lookup"):
        shares = "".join(f"{share:8.1%}" for share in result[name].values())
        rows.append(f"{name.replace('_', ' '):11}{shares}")
    rows.append(f"{counted(trial.cursors, 'cursor')} in {counted(trial.documents, 'document')}")
    return result, "\n".join(rows)


def _figures(total: "Evaluation") -> dict[str, Any]:
    names = ("tokens", "bytes", "loss", "nats_per_byte", "bits_per_byte")
    return {name: getattr(total, name) for name in names}


def score(
    model: Path,
    /,
    *paths: flags.InputPath,
    top: int | None = None,
    in_order: Annotated[bool, Parameter(name="--all")] = False,
    fail_above: str | None = None,
    html: Path | None = None,
    is_log: Annotated[bool, Parameter(name="--log")] = False,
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
        is_log: For log files: judge each line alone, leaving out timestamps, ids and counters.
        json: Print the result as one JSON object.
        jsonl: Print each line's result as a JSON object as soon as it is scored.
    """
    _check_layout(top, in_order, json, jsonl)
    threshold, is_percentile = _parse_limit(fail_above)
    if html:
        check_destination(html, "--html")

    from fastweight._api.sources import Sources
    from fastweight._inference.scoring.lines import Ranking, ShadedLine
    from fastweight._report.heat_map import HeatMap

    sources = Sources(paths, None, reading.keywords(), output=html)
    as_read = not json and (in_order or jsonl or (sources.live and top is None))
    loaded = using.load(model, SILENT if as_read else None, only_scores=True)
    if threshold is not None and is_percentile:
        threshold = loaded.calibrate(threshold, adapt=using.adaptation, log=is_log)
        log.info("%s of the validation lines is %.2f bits per byte.", fail_above, threshold)
    ranking = Ranking(_SHOWN_BY_DEFAULT if top is None and not json else top, threshold)
    heat_map = HeatMap(ranking)
    results = loaded._score(sources, using.adaptation, is_log)
    if threshold is not None and paths == ("-",):
        results = _unless_empty(results)
    every_line: list[Line] = []
    for result in results:
        ranking.add(result)
        if not isinstance(result, ShadedLine):
            continue
        if html:
            heat_map.add(result)
        if json and in_order:
            every_line.append(result.plain())
        elif jsonl:
            _show_json_line(result, ranking)
        elif as_read and (in_order or threshold is None or ranking.is_above(result)):
            _show_line(result, ranking, width=len(result.path) + 5)
    if html:
        write_atomic(html, heat_map.page().encode(), is_private=True)
        log.info("Wrote %s.", html)
    if json:
        skipped = [dataclasses.asdict(each) for each in sources.skipped]
        show_json(
            _as_json(ranking, every_line if in_order else ranking.lines())
            | {"recall": loaded.recall, "skipped": skipped}
        )
    elif as_read:
        say(ranking.summary())
    else:
        _show_ranking(ranking)
    return GATE_STATUS if ranking.lines_above else 0


def _check_layout(top: int | None, in_order: bool, json: bool, jsonl: bool) -> None:
    if top is not None and top < 0:
        raise InputError(f"--top must be 0 (all) or more, not {top}.")
    if top is not None and in_order:
        raise InputError("--all gives every line, and --top only some. Leave out one of them.")
    if jsonl and (json or top is not None):
        other = "--json" if json else "--top"
        raise InputError(f"--jsonl gives every line as it comes. Leave out {other}.")


def _unless_empty(
    results: Iterator["ShadedLine | FileScore"],
) -> Iterator["ShadedLine | FileScore"]:
    """A diff with no changes has no line above the limit, so it passes the gate."""
    from fastweight._inference.scoring.evaluation import NoTextError

    try:
        yield from results
    except NoTextError:
        log.info("Standard input has no text to score.")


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


def _line_as_json(line: "Line") -> dict[str, Any]:
    fields = ("path", "number", "text", "bytes", "bits", "bits_per_byte")
    return {name: getattr(line, name) for name in fields}


def _show_json_line(line: "ShadedLine", ranking: "Ranking") -> None:
    gate = {} if ranking.threshold is None else {"above": ranking.is_above(line)}
    show_json(_line_as_json(line) | gate)
    sys.stdout.flush()


def _as_json(ranking: "Ranking", lines: Sequence["Line"]) -> dict[str, Any]:
    return {
        "documents": ranking.total.documents,
        **_figures(ranking.total),
        "threshold": ranking.threshold,
        "lines_above": ranking.lines_above,
        "files": [{"path": path, **_figures(total)} for path, total in ranking.files()],
        "lines": list(map(_line_as_json, lines)),
    }


def _show_ranking(ranking: "Ranking") -> None:
    if len(files := ranking.files()) > 1:
        show_styled(_paint("Most surprising files, in bits per byte", "1"))
        for path, total in files:
            show_styled(f"{total.bits_per_byte:6.2f}  {_one_line(path)}")
        show_styled("")
    if lines := ranking.lines():
        show_styled(_paint("Most surprising lines, in bits per byte", "1"))
        width = max(len(_place(line)) for line in lines)
        for line in lines:
            _show_line(line, ranking, width)
        show_styled("")
    show_styled(ranking.summary())


def _show_line(line: "ShadedLine", ranking: "Ranking", width: int) -> None:
    from fastweight._report.heat_map import levelled

    figure = f"{line.bits_per_byte:6.2f}"
    figure = _paint(f"{figure}!", "1;31") if ranking.is_above(line) else f"{figure} "
    parts = levelled(line) if _has_colour() else [(line.text, 0)]
    text = "".join(_paint(harmless(text), _HEAT[level]) for text, level in parts)
    show_styled(f"{figure} {_paint(_place(line).ljust(width), '2')}  {text}")


def _place(line: "Line") -> str:
    return f"{_one_line(line.path)}:{line.number}"


def _one_line(path: str) -> str:
    return harmless(path).replace("\n", r"\n")


def _has_colour() -> bool:
    return (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )


def _paint(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if style and _has_colour() else text
