"""Bytes to text, in the encoding that chardet or the user names."""

import codecs
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import BinaryError, UnreadableError

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # chardet's names for a file with a byte order mark.
_CONTROLS_AS_SPACES = bytes.maketrans(b"\1\2\3\a\b\x0e\x0f\x1a\x1c\x1d\x1e\x1f", b" " * 12)
_UNDECODABLE = "\udcff"  # Unlike U+FFFD, no file can hold it.
codecs.register_error("fastweight", lambda error: (_UNDECODABLE, cast(Any, error).end))


@dataclass
class Findings:
    """What decoding one file brought to light."""

    encoding: str = "utf-8"
    is_guess: bool = False
    replaced: int = 0
    first_replaced_line: int = 0


def decode(chunks: Iterator[bytes], options: ReadOptions, findings: Findings) -> Iterator[str]:
    import chardet

    head = next(chunks, b"")
    # chardet takes a log's colours, backspaces and field separators for binary data, and has no
    # option against that. Its sample keeps the escapes of ISO-2022, and a binary file's signature.
    sample = head if b"\x1b$" in head else head.replace(b"\x1b", b" ")
    found = chardet.detect(
        sample if b"\0" in head else sample.translate(_CONTROLS_AS_SPACES),
        max_bytes=codecs.utf_8_decode(head, "ignore")[1] or 1,  # A chunk can end in a character.
        compat_names=False,
        # Code can pass for the first two, which are spelt in ASCII. cp1252 covers the third.
        exclude_encodings=("utf-7", "hz", "iso8859-1"),
    )["encoding"]
    if found is None:
        raise BinaryError("binary file")
    named = found if found in _MARKED else options.encoding
    findings.encoding = named or ("utf-8" if found == "ascii" else found)
    findings.is_guess = not named and findings.encoding != "utf-8"

    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(findings.encoding)("fastweight"), translate=not options.raw
    )
    line = 1
    for chunk in itertools.chain([head], chunks, [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:  # As when `utf-16` lacks the mark that gives its byte order.
            raise UnreadableError(f"not valid {findings.encoding}: {error}") from error
        if _UNDECODABLE in text and not findings.replaced:
            findings.first_replaced_line = line + text.count("\n", 0, text.index(_UNDECODABLE))
        findings.replaced += text.count(_UNDECODABLE)
        line += text.count("\n")
        if text:
            yield text.replace(_UNDECODABLE, "\ufffd")
