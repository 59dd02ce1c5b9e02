"""Finds a table's delimiter and header from its first lines."""

import itertools
import statistics
from collections.abc import Collection
from typing import NamedTuple

from fastweight._text.fields import USUAL_NAMES, fold
from fastweight._text.formats.rows import ONE_COLUMN, Dialect, Row, filled, read_rows

_SENTENCE_ENDS = (".", "!", "\u3002")
_TITLE_ROWS = 5
# Any text parses as one column, so that is only as good as a table that half fits.
_FIT_OF_ONE_COLUMN = 0.5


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


def find_layout(sample: list[str], delimiters: str, wanted: Collection[str]) -> TableLayout | None:
    names = {fold(name) for name in wanted}
    layouts = [_one_column(sample, names), *(_columns(sample, each, names) for each in delimiters)]
    return max(filter(None, layouts), key=lambda layout: layout[:3], default=None)


def _one_column(sample: list[str], wanted: set[str]) -> TableLayout | None:
    dialect = Dialect(ONE_COLUMN)
    if not (rows := list(read_rows(sample, dialect))):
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
    parsed = list(read_rows(sample, dialect))
    if _has_only_stray_quotes(parsed):
        dialect = dialect._replace(is_quoted=False)
        parsed = list(read_rows(sample, dialect))
    rows = {row.line: row.cells for row in parsed if not row.problem}
    if not rows or (header := _header(rows, wanted)) is None:
        return None
    width = len(rows[header.line])
    below = [row.cells for row in parsed if row.line > header.line]
    fitting = sum(len(cells) >= width and not filled(cells[width:]) for cells in below)
    fit = fitting / max(len(below), 1)
    if header.is_plain and not header.is_padded:  # Then it is no worse than one column.
        fit = max(fit, _FIT_OF_ONE_COLUMN)
    dialect = dialect._replace(width=width, is_padded=header.is_padded)
    return TableLayout(header.names_the_text, fit, width, dialect, header.line, not header.is_data)


def _header(rows: dict[int, list[str]], wanted: set[str]) -> _Header | None:
    """None if the delimiter that cut these rows seems to be part of the text."""
    line, is_named = _find_header_line(rows, wanted)
    top = rows[top_line := min(rows)]
    if not is_named and _is_data(rows[line]) and filled(top) > 1 and all(map(_is_name, top)):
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
    usual = statistics.median_high(map(filled, rows.values()))
    # Some tools end every row but the header with a delimiter.
    used = min(width, max(n for row in rows.values() for n, c in enumerate(row, 1) if c.strip()))

    def is_full(row: list[str]) -> bool:
        unnamed_index = not row[0].strip() and filled(row) == len(row) - 1  # As pandas writes.
        return len(row) >= used and (2 * filled(row) > usual or unnamed_index)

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
