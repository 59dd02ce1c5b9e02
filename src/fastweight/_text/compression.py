"""Reads bytes in bounded chunks, decompressing whatever its first bytes show to be compressed."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from fastweight._errors import InputError
from fastweight._text.skip_log import UnreadableError
from fastweight._text.wording import printable

CHUNK_BYTES = 1 << 20
SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
# Text shrinks 3 to 10 times, and the dullest logs about 100 times.
MAX_EXPANSION = 500
EXPANSION_ALLOWED_BYTES = 256 << 20

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)


def has_magic(head: bytes) -> bool:
    return _MAGIC.match(head) is not None


def decompressed(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """The content of a file. From a pipe, what has arrived comes without waiting for more."""
    head = b""
    # A pipe can deliver less than a magic number; none of those holds a line end.
    while len(head) < 16 and b"\n" not in head and (chunk := next(chunks, b"")):
        head += chunk
    content = itertools.chain([head], chunks)
    if not (magic := _MAGIC.match(head)):
        yield from content
        return
    file, produced = ChunkFile(content), 0
    try:
        for chunk in _METHODS[str(magic.lastgroup)](file):
            produced += len(chunk)
            check_expansion(produced, file.consumed, name)
            yield chunk
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise UnreadableError(f"damaged {magic.lastgroup} data ({error})") from error


def allowed_bytes(packed_bytes: int) -> int:
    return max(EXPANSION_ALLOWED_BYTES, MAX_EXPANSION * packed_bytes)


def check_expansion(unpacked_bytes: int, packed_bytes: int, name: str) -> None:
    if unpacked_bytes > allowed_bytes(packed_bytes):
        raise expands_too_much(name)


def expands_too_much(name: str) -> InputError:
    return InputError(
        f"{printable(name)} expands more than {MAX_EXPANSION} times, which real text "
        "does not. Decompress it yourself if it is what you want, or --exclude it."
    )


def chunks_of(file: Any) -> Iterator[bytes]:
    return iter(lambda: file.read1(CHUNK_BYTES), b"")


class ChunkFile(io.RawIOBase):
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


def _gunzip(file: ChunkFile) -> Iterator[bytes]:
    with gzip.open(file) as unpacked:
        yield from iter(lambda: unpacked.read(CHUNK_BYTES), b"")


def _streams(file: ChunkFile, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """`lzma.open` and `bz2.open` stop without a word at padding, or at a damaged later stream."""
    data, output = b"", bytearray()
    while data := data or file.read(1 << 16):
        if not (data := data.lstrip(b"\0")):
            continue
        stream = new_decompressor()
        while not stream.eof:
            if stream.needs_input and not (data := data or file.read(1 << 16)):
                raise EOFError("the file ends inside a stream")
            output += stream.decompress(data, CHUNK_BYTES - len(output))
            data = b""
            if len(output) == CHUNK_BYTES:
                yield bytes(output)
                output.clear()
        data = stream.unused_data
    if output:
        yield bytes(output)


def _unzstd(file: ChunkFile) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    longest_window = {zstd.DecompressionParameter.window_log_max.value: 31}  # `zstd --long=31`
    try:
        yield from _streams(file, lambda: zstd.ZstdDecompressor(options=longest_window))
    except zstd.ZstdError as error:
        raise OSError(error) from error


_METHODS: dict[str, Callable[[ChunkFile], Iterator[bytes]]] = {
    "gzip": _gunzip,
    "bzip2": lambda file: _streams(file, bz2.BZ2Decompressor),
    "xz": lambda file: _streams(file, lzma.LZMADecompressor),
    "zstd": _unzstd,
}
