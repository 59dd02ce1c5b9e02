"""Streams the rows of Parquet and Arrow files as records."""

from collections.abc import Iterator
from typing import IO, Any

from fastweight._errors import InputError
from fastweight._text.compression import check_expansion
from fastweight._text.records import Record
from fastweight._text.skip_log import UnreadableError
from fastweight._text.source_file import SourceFile

COLUMNAR_FORMATS = {".parquet": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}
_BATCH_ROWS = 256


def read_columnar(file: SourceFile) -> Iterator[Record]:
    format = COLUMNAR_FORMATS[file.suffix]
    with file.seekable() as stream:
        try:
            import pyarrow
        except ImportError as error:
            raise InputError(
                f"Reading {file.name} needs pyarrow. Run: pip install 'fastweight[parquet]'"
            ) from error
        number = unpacked = 0
        try:
            for batch in (_parquet_batches if format == "Parquet" else _arrow_batches)(
                stream, file
            ):
                unpacked += batch.nbytes
                check_expansion(unpacked, file.source.size, file.name)
                for start in range(0, len(batch), _BATCH_ROWS):
                    for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                        number += 1
                        yield Record(f"row {number}", row, batch.nbytes // len(batch))
        except MemoryError as error:
            raise UnreadableError(f"{format} data that does not fit in memory") from error
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UnreadableError(f"damaged {format} file ({error})") from error


def _parquet_batches(stream: IO[bytes], file: SourceFile) -> Iterator[Any]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    check_expansion(sum(group.total_byte_size for group in groups), file.source.size, file.name)
    yield from table.iter_batches(_BATCH_ROWS, columns=_readable_columns(table.schema_arrow))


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
    for batch in batches:
        batch = batch.select(_readable_columns(reader.schema))
        batch.validate(
            full=True
        )  # Arrow trusts the offsets in a file, and would crash on bad ones.
        yield batch


def _readable_columns(schema: Any) -> list[str]:
    """Those with text somewhere in them, and plain numbers, which may be joined to it."""
    return [
        column.name
        for column in schema
        if "string" in str(column.type) or str(column.type).startswith(("int", "uint", "double"))
    ]
