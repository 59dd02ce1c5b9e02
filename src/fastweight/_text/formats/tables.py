"""Streams the rows of CSV, TSV and Parquet files as records."""

import csv
import itertools
import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fastweight._errors import InputError
from fastweight._text import compression, fields
from fastweight._text.fields import USUAL_NAMES, Record, fold, record_too_large
from fastweight._text.formats.json_records import split_lines
from fastweight._text.skip_log import UnreadableError, printable

DELIMITERS = ",;\t|"
SAMPLE_LINES = 200


class _Layout(NamedTuple):
    """One way to read a table. The first three fields rank it against the others."""

    names_the_text: bool
    rows_that_fit: float
    width: int
    dialect: dict[str, Any]
    header_line: int


def read_table(
    pieces: Iterator[str], name: str, text_field: str | None, left_out: Counter[str]
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), fields.MAX_RECORD_CHARS))
    lines = split_lines(pieces, name)
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    delimiters = DELIMITERS
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0])):  # Excel's own hint.
        delimiters, sample[0] = declared[1], "\n"
    layouts = [layout for d in delimiters if (layout := _find_layout(sample, d, text_field))]
    if not layouts:
        return
    layout = max(layouts, key=lambda layout: layout[:3])

    header: list[str] = []
    for line, row, size in _rows(itertools.chain(sample, lines), layout.dialect):
        place = f"line {line}"
        if size > fields.MAX_RECORD_CHARS:
            raise record_too_large(name, place)
        if row == header:
            continue
        if line < layout.header_line:
            left_out["rows above a table's header"] += 1
        elif isinstance(row, csv.Error):
            yield Record(place, None, size, f"malformed row ({row})")
        elif not header:
            header, columns = row, _name_columns(row)
        elif _filled(row[len(header) :]):
            yield Record(place, None, size, f"{len(row)} cells under a header of {len(header)}")
        else:
            yield Record(place, dict(zip(columns, row, strict=False)), size)


def _rows(
    lines: Iterable[str], dialect: dict[str, Any]
) -> Iterator[tuple[int, list[str] | csv.Error, int]]:
    """Each row that is not blank, with its first line and its size."""
    size = 0

    def counted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            yield line

    reader = csv.reader(counted(), strict=True, **dialect)
    while True:
        line, size = reader.line_num + 1, 0
        try:
            if _filled(row := next(reader)):
                yield line, row, size
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > line:  # An open quote swallows the rows after it.
                error = csv.Error(f"{error}; it runs on to line {reader.line_num}")
            yield line, error, size


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _name_columns(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip()
        names[name if name and name not in names else f"{name or 'column'}_{number}"] = None
    return list(names)


def _find_dialect(sample: list[str], delimiter: str) -> dict[str, Any]:
    dialect: dict[str, Any] = {"delimiter": delimiter}
    # Many tools write tab-separated text with no quoting, so a quote in it is just a quote.
    if delimiter == "\t":
        for _, row, _ in _rows(sample, dialect):
            cut_by_sampling = len(sample) == SAMPLE_LINES and "end of data" in str(row)
            if isinstance(row, csv.Error) and not cut_by_sampling:
                return {**dialect, "quoting": csv.QUOTE_NONE}
    return dialect


def _find_layout(sample: list[str], delimiter: str, text_field: str | None) -> _Layout | None:
    dialect = _find_dialect(sample, delimiter)
    parsed = list(_rows(sample, dialect))
    rows = {line: row for line, row, _ in parsed if isinstance(row, list)}
    if not rows:
        return None
    header, is_named = _find_header(rows, text_field)
    width = len(rows[header])
    # A space after every delimiter of the header is padding; otherwise spaces are text.
    dialect["skipinitialspace"] = {cell[:1] for cell in rows[header][1:]} == {" "}
    below = [row for line, row, _ in parsed if line > header]
    fitting = sum(
        isinstance(row, list) and len(row) >= width and not _filled(row[width:]) for row in below
    )
    # Any character that the file lacks parses it perfectly, as one column.
    fit = fitting / max(len(below), 1) if width > 1 or is_named else 0.5
    return _Layout(is_named, fit, width, dialect, header)


def _find_header(rows: dict[int, list[str]], text_field: str | None) -> tuple[int, bool]:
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
    names = {fold(text_field)} if text_field else USUAL_NAMES
    named = [line for line, row in rows.items() if any(fold(cell) in names for cell in row)]
    if not named or header in named:
        return header, header in named
    # Where its shape does not single the header out, the name of the text column does.
    if named[0] < header:
        return named[0], True
    if width <= 2 and named[0] in list(rows)[:5]:
        # But a short label that happens to be "code" or "message" is data.
        below = [row for line, row in rows.items() if line >= named[0]]
        sizes = [sum(map(len, cells)) for cells in itertools.zip_longest(*below, fillvalue="")]
        longest = max(zip(sizes, rows[named[0]], strict=False))[1]
        if text_field or fold(longest) in names:
            return named[0], True
    return header, False


def read_parquet(path: str) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(
            f"Reading {printable(path)} needs pyarrow. Run: pip install 'fastweight[parquet]'"
        ) from error

    def holds_text(kind: Any) -> bool:
        if pyarrow.types.is_dictionary(kind):
            return holds_text(kind.value_type)
        return "string" in str(kind) and (not kind.num_fields or pyarrow.types.is_struct(kind))

    with open(path, "rb") as file, tempfile.TemporaryFile() as unpacked:
        is_packed = path.lower().endswith(compression.SUFFIXES)
        if is_packed:  # Parquet is read from its end, which takes a real file.
            unpacked.writelines(compression.read_chunks(file, path))
        try:
            table = pyarrow.parquet.ParquetFile(
                unpacked if is_packed else file, buffer_size=1 << 20, pre_buffer=False
            )
            columns = [column.name for column in table.schema_arrow if holds_text(column.type)]
            batches = table.iter_batches(batch_size=256, columns=columns)
            for number, row in enumerate((r for b in batches for r in b.to_pylist()), 1):
                yield Record(f"row {number}", row, 1)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UnreadableError(f"damaged Parquet file ({error})") from error
