"""Cuts the lines of a table into rows of cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

ONE_COLUMN = "\ufffe"
"""The delimiter of a table that has none. It is not a character, so no text holds it."""
_LINES_TO_BE_SURE = 100
_NUMBER_OR_ID = re.compile(r'[^\s\d"]*\d\S*$')


class Row(NamedTuple):
    line: int
    cells: list[str]
    size: int
    problem: str | None = None
    has_stray_quote: bool = False


class Dialect(NamedTuple):
    delimiter: str
    width: int = 1
    is_padded: bool = False
    is_quoted: bool = True


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def read_rows(lines: Iterable[str], dialect: Dialect) -> Iterator[Row]:
    """Those that are not blank."""
    # CSV must quote. Tabs and lists are often written with no quoting, so a quote may be text.
    read = _loosely_quoted if dialect.delimiter in ("\t", ONE_COLUMN) else _strictly_quoted
    return (row for row in read(lines, dialect) if row.problem or any(map(str.strip, row.cells)))


def _reader(lines: Iterable[str], dialect: Dialect) -> Iterator[list[str]]:
    return csv.reader(
        lines, strict=True, delimiter=dialect.delimiter, skipinitialspace=dialect.is_padded
    )


def _strictly_quoted(lines: Iterable[str], dialect: Dialect) -> Iterator[Row]:
    size = last = 0

    def counted() -> Iterator[str]:
        nonlocal size, last
        for line in lines:
            size, last = size + len(line), last + 1
            yield line

    reader = _reader(counted(), dialect)
    while True:
        first, size = last + 1, 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            extent = f"; it runs on to line {last}" * (last > first)  # An open quote swallows rows.
            yield Row(first, [], size, f"malformed row ({error}{extent})")
        else:
            yield Row(first, cells, size)


def _loosely_quoted(lines: Iterable[str], dialect: Dialect) -> Iterator[Row]:
    numbered, again = enumerate(lines, 1), None
    while entry := again or next(numbered, None):
        (first, line), again = entry, None
        if not (dialect.is_quoted and '"' in line):
            yield Row(first, _split(line, dialect), len(line))
            continue
        taken = [line]
        cells = _unquote(taken, numbered, dialect)
        if cells is not None and _is_quoting(taken, cells, dialect):
            yield Row(first, cells, sum(map(len, taken)))
            continue
        if len(taken) > 1:  # The quote that ended the attempt may open a cell of its own.
            again = (first + len(taken) - 1, taken.pop())
        for number, line in enumerate(taken, first):
            yield Row(number, _split(line, dialect), len(line), has_stray_quote=number == first)


def _split(line: str, dialect: Dialect) -> list[str]:
    cells = line.rstrip("\r\n").split(dialect.delimiter)
    return [cell.lstrip(" ") for cell in cells] if dialect.is_padded else cells


def _unquote(
    taken: list[str], following: Iterator[tuple[int, str]], dialect: Dialect
) -> list[str] | None:
    """The row that starts with the line in `taken`, which gains the other lines that it spans."""

    def lines() -> Iterator[str]:
        yield taken[0]
        for _, line in following:
            taken.append(line)
            if len(taken) == _LINES_TO_BE_SURE and _are_rows(taken, dialect):
                return
            yield line

    try:
        return next(_reader(lines(), dialect))
    except csv.Error:
        return None


def _is_quoting(lines: list[str], cells: list[str], dialect: Dialect) -> bool:
    if len(lines) > 1:
        return not _are_rows(lines, dialect)
    return len(cells) >= dialect.width or len(_split(lines[0], dialect)) != dialect.width


def _are_rows(lines: list[str], dialect: Dialect) -> bool:
    """Whether the lines are whole rows as they stand, and not the lines of one cell."""
    first, *others = (_split(line, dialect) for line in lines if line.strip())
    quotes_all = len(first[0]) > 1 and first[0][0] == first[0][-1] == '"'
    if quotes_all or not 1 < dialect.width <= len(first):
        return False
    starts_alike = _NUMBER_OR_ID.match if _NUMBER_OR_ID.match(first[0]) else str.strip
    whole = sum(len(cells) >= dialect.width and bool(starts_alike(cells[0])) for cells in others)
    return 2 * whole > len(others)
