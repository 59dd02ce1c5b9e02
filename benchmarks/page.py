"""Writes tables into the performance page."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

Table = list[Sequence[object]]
"""The first row is the heading."""


def spread(values: Sequence[float], spec: str) -> str:
    """The median, and then the range if there are several."""
    median = format(statistics.median(values), spec)
    return f"{median} ({min(values):{spec}}–{max(values):{spec}})" if len(values) > 1 else median


def rounded(value: float) -> str:
    """To three digits, since a speed never repeats more closely."""
    return f"{float(f'{value:.3g}'):,.0f}"


def by_column(corner: str, columns: dict[str, dict[str, object]]) -> Table:
    labels = next(iter(columns.values()))
    rows = ([label, *(column[label] for column in columns.values())] for label in labels)
    return [[corner, *columns], *rows]


def markdown(table: Table) -> str:
    heading, *rows = table
    lines = (heading, ["-"] * len(heading), *rows)
    return "\n".join(f"|{'|'.join(map(str, cells))}|" for cells in lines)


def write(page: Path, part: str, text: str) -> None:
    """Replace what stands between `<!--part-->` and `<!--/part-->`."""
    between = re.compile(rf"(?<=<!--{part}-->\n).*(?=<!--/{part}-->)", re.DOTALL)
    changed, count = between.subn(lambda _: f"\n{text}\n\n", page.read_text(encoding="utf-8"))
    if not count:
        raise ValueError(f"{page} lacks the lines <!--{part}--> and <!--/{part}-->.")
    page.write_text(changed, encoding="utf-8")
