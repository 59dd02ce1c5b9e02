"""Streams the rows of CSV and TSV files as records, finding their delimiter and header."""

import csv
import itertools
import re
import statistics
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from fastweight._text import records
from fastweight._text.fields import USUAL_NAMES, fold
from fastweight._text.records import Record, record_too_large, split_lines
from fastweight._text.source import SourceFile

DELIMITERS = ",;\t|"
SAMPLE_LINES = 200

_SENTENCE_ENDS = (".", "!", "\u3002")
_TITLE_ROWS = 5
# Any text parses as one column, so that is only as good as a table that half fits.
_FIT_OF_ONE_COLUMN = 0.5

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


class TableLayout(NamedTuple):
    """One way to read a table. The first three fields rank it against the others."""

    names_the_text: bool
    rows_that_fit: float
    width: int
    dialect: Dialect
    first_line: int
    """That of the header, or of the first row if there is none."""
    has_header: bool


class _Header(NamedTuple):
    line: int
    names_the_text: bool
    is_data: bool
    """Then the table has no header, and this is its first row."""
    is_plain: bool
    """Whether it is the top row, and holds only names."""
    is_padded: bool
    """Whether a space follows each delimiter."""


def read_table(pieces: Iterator[str], file: SourceFile) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_CHARS))
    lines = split_lines(pieces, file.name)
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    delimiters = DELIMITERS
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0])):  # Excel's own hint.
        delimiters, sample[0] = declared[1], "\n"
    if (layout := _find_layout(sample, delimiters, file.options.text_fields)) is None:
        return
    header, width = None, layout.width
    columns = _name_columns([""] * width)
    if not layout.has_header:
        file.notice("tables with no header", f"{file.name} has no header, so every row is read.")

    rows = _read_rows(itertools.chain(sample, lines), layout.dialect)
    for line, cells, size, problem, has_stray_quote in rows:
        place = f"line {line}"
        if has_stray_quote or (not layout.dialect.is_quoted and '"' in "".join(cells)):
            file.notice(
                "stray quotes", f"Quotes in {file.name} are read as text, first at {place}."
            )
        if size > records.MAX_RECORD_CHARS:
            raise record_too_large(file.name, place)
        if cells == header:  # Files that were joined end to end repeat it.
            continue
        if line < layout.first_line:
            file.left_out["rows above a table's header"] += 1
        elif problem:
            yield Record(place, None, size, problem)
        elif layout.has_header and header is None:
            header, columns = cells, _name_columns(cells)
        elif len(cells) > width and _filled(cells[width:]):
            yield Record(place, None, size, f"{len(cells)} cells in a table of {width} columns")
        else:
            if width == 1 and "\n" in cells[0]:  # No other column shows where its rows end.
                file.notice(
                    "cells of several lines",
                    f"Quotes join several lines of {file.name} into one row, first at {place}.",
                )
            yield Record(place, dict(zip(columns, cells, strict=False)), size)


def _name_columns(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip()
        names[name if name and name not in names else f"{name or 'column'}_{number}"] = None
    return list(names)


def _find_layout(sample: list[str], delimiters: str, wanted: Collection[str]) -> TableLayout | None:
    names = {fold(name) for name in wanted}
    layouts = [_one_column(sample, names), *(_columns(sample, each, names) for each in delimiters)]
    return max(filter(None, layouts), key=lambda layout: layout[:3], default=None)


def _one_column(sample: list[str], wanted: set[str]) -> TableLayout | None:
    dialect = Dialect(ONE_COLUMN)
    if not (rows := list(_read_rows(sample, dialect))):
        return None
    top = rows[:_TITLE_ROWS]
    named = [row for row in top if fold(row.cells[0]) in (wanted or USUAL_NAMES)]
    # Under a title, the header is a single word above sentences.
    words = [row for row in top if row.cells[0].strip().isidentifier()]
    are_sentences = 2 * sum(_is_name(row.cells[0]) for row in rows) < len(rows)
    header = (named or (words if are_sentences else []) or top)[0]
    has_header = bool(named) or _is_name(header.cells[0])
    return TableLayout(bool(named), _FIT_OF_ONE_COLUMN, 1, dialect, header.line, has_header)


def _columns(sample: list[str], delimiter: str, wanted: set[str]) -> TableLayout | None:
    if (first := next((line for line in sample if delimiter in line), None)) is None:
        return None
    dialect = Dialect(delimiter, first.count(delimiter) + 1)
    parsed = list(_read_rows(sample, dialect))
    if _has_only_stray_quotes(parsed):
        dialect = dialect._replace(is_quoted=False)
        parsed = list(_read_rows(sample, dialect))
    rows = {row.line: row.cells for row in parsed if not row.problem}
    if not rows or (header := _header(rows, wanted)) is None:
        return None
    width = len(rows[header.line])
    below = [row.cells for row in parsed if row.line > header.line]
    fitting = sum(len(cells) >= width and not _filled(cells[width:]) for cells in below)
    fit = fitting / max(len(below), 1)
    if header.is_plain and not header.is_padded:  # Then it is no worse than one column.
        fit = max(fit, _FIT_OF_ONE_COLUMN)
    dialect = dialect._replace(width=width, is_padded=header.is_padded)
    return TableLayout(header.names_the_text, fit, width, dialect, header.line, not header.is_data)


def _header(rows: dict[int, list[str]], wanted: set[str]) -> _Header | None:
    """None if the delimiter that cut these rows seems to be part of the text."""
    line, is_named = _find_header_line(rows, wanted)
    top = rows[top_line := min(rows)]
    if not is_named and _is_data(rows[line]) and _filled(top) > 1 and all(map(_is_name, top)):
        line = top_line  # The rows are wider than their header, for want of quotes.
    cells = rows[line]
    header = _Header(
        line,
        names_the_text=is_named,
        is_data=not is_named and _is_data(cells),
        is_plain=line == top_line and all(map(_is_name, cells)),
        is_padded={cell[:1] for cell in cells[1:]} == {" "},
    )
    is_punctuation = header.is_padded and not (header.is_plain or is_named)
    is_under_one_name = header.is_data and len(top) == 1
    return None if len(cells) == 1 or is_punctuation or is_under_one_name else header


def _has_only_stray_quotes(rows: list[Row]) -> bool:
    """Then nothing quoted the file, and a cell that is all in quotation marks keeps them."""
    needed_quoting = (
        "\n" in cell
        or (cell.count('"') and row.size > sum(map(len, row.cells)) + len(row.cells) + 1)
        for row in rows
        for cell in row.cells
    )
    return any(row.has_stray_quote for row in rows) and not any(needed_quoting)


def _is_name(cell: str) -> bool:
    cell = cell.strip()
    return len(cell) <= 40 and len(cell.split()) <= 4 and not cell.endswith((*_SENTENCE_ENDS, "?"))


def _is_data(cells: list[str]) -> bool:
    """A survey's header has long questions, but no statement, and no number beside them."""
    long = [cell.strip() for cell in cells if not _is_name(cell) and not cell.strip().isascii()]
    long += [cell.strip() for cell in cells if not _is_name(cell) and len(cell.split()) > 2]
    has_number = any(cell.strip().isdigit() for cell in cells)
    return any(has_number or cell.endswith(_SENTENCE_ENDS) for cell in long)


def _find_header_line(rows: dict[int, list[str]], wanted: set[str]) -> tuple[int, bool]:
    """The header's line, and whether it names the text column."""
    # The header is the first row that is about as full as the rest: a title has a cell or two.
    width = statistics.mode(len(row) for row in reversed(rows.values()))
    usual = statistics.median_high(map(_filled, rows.values()))
    # Some tools end every row but the header with a delimiter.
    used = min(width, max(n for row in rows.values() for n, c in enumerate(row, 1) if c.strip()))

    def is_full(row: list[str]) -> bool:
        unnamed_index = not row[0].strip() and _filled(row) == len(row) - 1  # As pandas writes.
        return len(row) >= used and (2 * _filled(row) > usual or unnamed_index)

    header = next((line for line, row in rows.items() if is_full(row)), min(rows))
    names = wanted or USUAL_NAMES
    named = [
        line for line, row in rows.items() if any(len(c) < 999 and fold(c) in names for c in row)
    ]
    if not named or header in named:
        return header, header in named
    # Where its shape does not single the header out, the name of the text column does.
    if named[0] < header:
        return named[0], True
    if width <= 2 and named[0] in list(rows)[:_TITLE_ROWS]:
        # But a short label that happens to be "code" or "message" is data.
        below = [row for line, row in rows.items() if line >= named[0]]
        sizes = [sum(map(len, cells)) for cells in itertools.zip_longest(*below, fillvalue="")]
        longest = max(zip(sizes, rows[named[0]], strict=False))[1]
        if wanted or fold(longest) in names:
            return named[0], True
    return header, False


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _read_rows(lines: Iterable[str], dialect: Dialect) -> Iterator[Row]:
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
