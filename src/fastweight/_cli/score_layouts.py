"""The ways in which `score` prints. Each gives a function that takes the lines as they come."""

import contextlib
import dataclasses
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fastweight._cli.evaluate import figures
from fastweight._cli.terminal import say, show_json, show_styled
from fastweight._escaping import harmless
from fastweight._inference.scoring.lines import Line, Ranking, ShadedLine
from fastweight._logs.alerts import Alerts
from fastweight._logs.watcher import LogLine
from fastweight._report.heat_map import levelled
from fastweight._text.skip_log import Skipped

ShowLine = Callable[[ShadedLine], None]

_FIELDS = ("path", "number", "text", "bytes", "bits", "bits_per_byte")
# Black on ever deeper backgrounds reads well in both light and dark terminals.
_HEAT = ("", "38;5;16;48;5;229", "38;5;16;48;5;221", "38;5;16;48;5;208", "38;5;231;48;5;160")


@contextlib.contextmanager
def as_read(ranking: Ranking, jsonl: bool, only_above: bool) -> Iterator[ShowLine]:
    def show(line: ShadedLine) -> None:
        if jsonl:
            gate = {} if ranking.threshold is None else {"above": ranking.is_above(line)}
            _show_json_line(_as_json(line, ranking) | gate)
        elif not only_above or ranking.is_above(line):
            _show_line(_figure(line, ranking), line)

    yield show
    say(ranking.summary())


@contextlib.contextmanager
def alerts(ranking: Ranking, jsonl: bool) -> Iterator[ShowLine]:
    def tell(line: LogLine, more: int) -> None:
        if jsonl:
            _show_json_line(_as_json(line, ranking) | {"count": line.count})
        else:
            _show_line(_figure(line, ranking) if line.count == 1 else f"{more:+6,} ", line)

    def show(line: ShadedLine) -> None:
        if isinstance(line, LogLine) and ranking.is_above(line):
            told.add(line)

    told = Alerts(tell)
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with told.counting():
            yield show
    finally:
        signal.signal(signal.SIGTERM, usual)
    say(ranking.summary())


@contextlib.contextmanager
def one_object(
    ranking: Ranking, in_order: bool, recall: str, skipped: Sequence[Skipped]
) -> Iterator[ShowLine]:
    lines: list[dict[str, Any]] = []
    yield lambda line: lines.append(_as_json(line, ranking)) if in_order else None
    for line in () if in_order else ranking.lines():
        count = ranking.count_of(line)
        lines.append(_as_json(line, ranking) | ({"count": count} if count else {}))
    show_json(
        {
            "documents": ranking.total.documents,
            **figures(ranking.total),
            "threshold": ranking.threshold,
            "lines_above": ranking.lines_above,
            "files": [{"path": path, **figures(total)} for path, total in ranking.files()],
            "lines": lines,
            "recall": recall,
            "skipped": [dataclasses.asdict(each) for each in skipped],
        }
    )


@contextlib.contextmanager
def ranked(ranking: Ranking) -> Iterator[ShowLine]:
    yield lambda line: None
    if len(files := ranking.files()) > 1:
        show_styled(_paint("Most surprising files, in bits per byte", "1"))
        for path, total in files:
            show_styled(f"{total.bits_per_byte:6.2f}  {_one_line(path)}")
        show_styled("")
    if lines := ranking.lines():
        show_styled(_paint("Most surprising lines, in bits per byte", "1"))
        width = max(len(_place(line)) for line in lines)
        for line in lines:
            count = ranking.count_of(line) or 1
            _show_line(_figure(line, ranking), line, width, f"  ({count:,} times)" * (count > 1))
        show_styled("")
    show_styled(ranking.summary())


def _as_json(line: Line, ranking: Ranking) -> dict[str, Any]:
    return {name: getattr(line, name) for name in _FIELDS} | ranking.details(line)


def _show_json_line(line: dict[str, Any]) -> None:
    show_json(line)
    sys.stdout.flush()


def _figure(line: Line, ranking: Ranking) -> str:
    figure = f"{line.bits_per_byte:6.2f}"
    return _paint(f"{figure}!", "1;31") if ranking.is_above(line) else f"{figure} "


def _show_line(figure: str, line: ShadedLine, width: int = 0, remark: str = "") -> None:
    parts = levelled(line) if _has_colour() else [(line.text, 0)]
    text = "".join(_paint(harmless(text), _HEAT[level]) for text, level in parts)
    place = _place(line).ljust(width or len(line.path) + 5)
    show_styled(f"{figure} {_paint(place, '2')}  {text}{remark and _paint(remark, '2')}")


def _place(line: Line) -> str:
    return f"{_one_line(line.path)}:{line.number}"


def _one_line(path: str) -> str:
    return harmless(path).replace("\n", r"\n")


def _has_colour() -> bool:
    return (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )


def _paint(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if style and _has_colour() else text
