"""Reads bytes in bounded chunks, decompressing whatever its first bytes show to be compressed."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from fastweight._errors import InputError
from fastweight._text.skip_log import UnreadableError, printable

CHUNK_BYTES = 1 << 20
SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
# Text shrinks 3 to 10 times, and the dullest logs about 100 times.
MAX_EXPANSION = 500
EXPANSION_ALLOWED_BYTES = 256 << 20

_OPENERS: dict[str, Callable[[Any], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)


def read_chunks(file: Any, name: str) -> Iterator[bytes]:
    """Yield a binary file's content. From a pipe, yield what has arrived without waiting."""
    chunks = iter(lambda: file.read1(CHUNK_BYTES), b"")
    head = b""
    # A pipe can deliver less than a magic number; none of those holds a line end.
    while len(head) < 16 and b"\n" not in head and (chunk := next(chunks, b"")):
        head += chunk
    content = itertools.chain([head], chunks)
    if magic := _MAGIC.match(head):
        yield from _decompress(_ChunkFile(content), str(magic.lastgroup), name)
    else:
        yield from content


class _ChunkFile(io.RawIOBase):
    """A file over an iterator of chunks, which counts the bytes taken from it."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.consumed = 0
        self._chunks = chunks
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._current.readinto(buffer)):
            self._current = io.BytesIO(next(self._chunks, b""))
            count = self._current.readinto(buffer)
        self.consumed += count
        return count


def _decompress(file: _ChunkFile, method: str, name: str) -> Iterator[bytes]:
    produced = 0
    try:
        for chunk in _unzstd(file) if method == "zstd" else _unpack(file, method):
            produced += len(chunk)
            if produced > max(EXPANSION_ALLOWED_BYTES, MAX_EXPANSION * file.consumed):
                raise InputError(
                    f"{printable(name)} expands more than {MAX_EXPANSION} times, which real text "
                    "does not. Decompress it yourself if it is what you want, or --exclude it."
                )
            yield chunk
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise UnreadableError(f"damaged {method} data ({error})") from error


def _unpack(file: _ChunkFile, method: str) -> Iterator[bytes]:
    with _OPENERS[method](file) as unpacked:
        while chunk := unpacked.read(CHUNK_BYTES):
            yield chunk


def _unzstd(file: _ChunkFile) -> Iterator[bytes]:
    """zstandard's own reader takes a truncated file for a whole one, so follow the frames."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # As from `zstd --long=31`.
    frame = decompressor.decompressobj()
    output = bytearray()
    # Output cannot be limited, but 1 kB of input gives at most 32 MB.
    while data := (frame.eof and frame.unused_data) or file.read(1024):
        if frame.eof:
            frame = decompressor.decompressobj()
        try:
            output += frame.decompress(data)
        except zstandard.ZstdError as error:
            raise OSError(error) from error
        while len(output) >= CHUNK_BYTES:
            yield bytes(output[:CHUNK_BYTES])
            del output[:CHUNK_BYTES]
    if not frame.eof:
        raise EOFError("the file ends inside a frame")
    yield bytes(output)
