"""Streams the rows of Parquet and Arrow files as records."""

import contextlib
import re
from collections.abc import Iterator
from typing import IO, Any

from fastweight._errors import InputError
from fastweight._text.compression import check_expansion
from fastweight._text.formats.json_files import parse_json
from fastweight._text.records import Record
from fastweight._text.skip_log import UnreadableError
from fastweight._text.source import COLUMNAR_FORMATS, SourceFile

_BATCH_ROWS, _BATCH_BYTES = 256, 64 << 20
_JSON = "extension<arrow.json>"
_READABLE = re.compile(f"string|{_JSON}|^u?int|^double")


def read_columnar(file: SourceFile) -> Iterator[Record]:
    format = COLUMNAR_FORMATS[file.suffix]
    with file.seekable() as stream:
        try:
            import pyarrow
        except ImportError as error:
            raise InputError(
                f"Reading {file.name} needs pyarrow. Run: pip install 'fastweight[parquet]'"
            ) from error
        read_batches = _parquet_batches if format == "Parquet" else _arrow_batches
        unpacked = 0
        try:
            for number, (row, size) in enumerate(_rows(read_batches(stream, file)), 1):
                check_expansion(unpacked := unpacked + size, file.source.size, file.name)
                yield Record(f"row {number}", row, size)
        except InputError:
            raise
        except MemoryError as error:
            raise UnreadableError(f"{format} data that does not fit in memory") from error
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise UnreadableError(f"damaged {format} file ({error})") from error


def _rows(batches: Iterator[Any]) -> Iterator[tuple[dict[str, Any], int]]:
    """Each with its size."""
    import pyarrow

    for batch in batches:
        if batch.num_columns:  # A cast of no columns would lose the rows.
            batch = batch.cast(pyarrow.schema(_readable_fields(batch.schema)))
        size, step = batch.nbytes // max(len(batch), 1), _BATCH_ROWS
        has_dictionary = any("dictionary<" in str(each) for each in batch.schema.types)
        json_columns = [field for field in batch.schema if _JSON in str(field.type)]
        if has_dictionary:  # Each row may repeat all of it.
            step = min(step, 1 + _BATCH_BYTES // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            for row in batch.slice(start, step).to_pylist():
                for column in json_columns:
                    cell, row[column.name] = row[column.name], None
                    # A record that needs a broken cell is then listed, and no other is lost.
                    with contextlib.suppress(ValueError):
                        row[column.name] = _with_json_parsed(cell, column.type)
                yield row, len(str(row)) if has_dictionary else size


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """Arrow gives what has its JSON type as text."""
    if value is None or _JSON not in str(kind):
        return value
    if isinstance(value, str):
        value, problem = parse_json(value)
        if problem:
            raise ValueError(problem)
    elif isinstance(value, dict):
        return {field.name: _with_json_parsed(value[field.name], field.type) for field in kind}
    elif hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return value


def _parquet_batches(stream: IO[bytes], file: SourceFile) -> Iterator[Any]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    check_expansion(sum(group.total_byte_size for group in groups), file.source.size, file.name)
    columns = [field.name for field in _readable_fields(table.schema_arrow)]
    yield from table.iter_batches(_BATCH_ROWS, columns=columns)


def _arrow_batches(stream: IO[bytes], file: SourceFile) -> Iterator[Any]:
    import pyarrow.ipc

    # `save_to_disk` writes Arrow's stream format, and Feather is its file format.
    is_file_format = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_file_format:
        reader = pyarrow.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pyarrow.ipc.open_stream(stream)
    columns = [field.name for field in _readable_fields(reader.schema)]
    for batch in batches:
        batch = batch.select(columns)
        batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on bad ones.
        yield batch


def _readable_fields(fields: Any) -> list[Any]:
    """Text, and plain numbers to join to it. Pictures are large, and not every date converts."""
    return [
        field.with_type(_readable_type(field.type))
        for field in fields
        if _READABLE.search(str(field.type))
    ]


def _readable_type(kind: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_struct(kind):
        return pyarrow.struct(_readable_fields(kind))
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(kind.value_field.with_type(_readable_type(kind.value_type)))
    return kind
