"""Reads the sources of a Jupyter notebook's cells, without their outputs."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fastweight._text import records
from fastweight._text.records import Record
from fastweight._text.skip_log import UnreadableError
from fastweight._text.source_file import SourceFile, read_at_least

_PASTED_PICTURE = re.compile(r"(data:image/[\w.+-]+;base64,)[\w+/=]{100,}")


def read_notebook(file: SourceFile) -> Iterator[Record]:
    limit = records.MAX_RECORD_CHARS
    if len(text := read_at_least(file.text(), limit + 1)) > limit:
        raise UnreadableError(f"a notebook of over {limit:,} characters; clear its outputs")
    if not text:
        return
    try:
        sources = [source for cell in _cells(json.loads(text)) if (source := _source(cell)).strip()]
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"damaged notebook ({error})") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise UnreadableError("damaged notebook (it has no list of cells with sources)") from error
    yield Record("", _PASTED_PICTURE.sub(r"\1", "\n\n".join(sources)), len(text))


def _cells(notebook: Any) -> list[Any]:
    # Before version 4, cells were in worksheets, and the source of code was its "input".
    return [cell for sheet in notebook.get("worksheets", [notebook]) for cell in sheet["cells"]]


def _source(cell: Any) -> str:
    return "".join(cell.get("source", cell.get("input", "")))
