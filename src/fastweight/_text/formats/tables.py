"""Streams the rows of CSV and TSV files as records."""

import csv
import itertools
import re
from collections.abc import Iterator

from fastweight._text import records
from fastweight._text.formats.rows import filled, read_rows
from fastweight._text.formats.table_layout import find_layout
from fastweight._text.records import Record, record_too_large, split_lines
from fastweight._text.source_file import SourceFile

DELIMITERS = ",;\t|"
SAMPLE_LINES = 200


def read_table(pieces: Iterator[str], file: SourceFile) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_CHARS))
    lines = split_lines(pieces, file.name)
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    delimiters = DELIMITERS
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0])):  # Excel's own hint.
        delimiters, sample[0] = declared[1], "\n"
    if (layout := find_layout(sample, delimiters, file.options.text_fields)) is None:
        return
    header, width = None, layout.width
    columns = _name_columns([""] * width)
    if not layout.has_header:
        file.notice("tables with no header", f"{file.name} has no header, so every row is read.")

    rows = read_rows(itertools.chain(sample, lines), layout.dialect)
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
        elif len(cells) > width and filled(cells[width:]):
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
