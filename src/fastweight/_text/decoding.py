"""Bytes to text. What is not UTF-8 is whatever chardet says that it is.

It is not asked about UTF-8. It takes a coloured log for binary data, and one bad byte for another
encoding, and has no option against either.
"""

import codecs
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import BinaryError, UnreadableError

HEAD_BYTES = 8000  # As far as git looks for a NUL.

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_HIGH_BYTES_OF_UTF16 = bytes(range(7))  # From Latin to Arabic.
_WIDE = ("utf-16", "utf-32")


@dataclass
class Findings:
    """What decoding one file brought to light."""

    encoding: str = "utf-8"
    is_guess: bool = False
    replaced: int = 0
    first_replaced_line: int = 0


def decode(chunks: Iterator[bytes], options: ReadOptions, findings: Findings) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=not options.raw)
    texts = filter(None, _decode_bytes(chunks, options.encoding, findings))
    for text in itertools.chain([next(texts, "").removeprefix("\ufeff")], texts):
        if text := newlines.decode(text):
            yield text
    if text := newlines.decode("", final=True):
        yield text


def _detect(sample: bytes) -> str:
    import chardet

    encoding = chardet.detect(sample, prefer_superset=True, compat_names=False)["encoding"]
    if encoding is None:
        raise BinaryError("binary file")
    return encoding


def _has_many_nuls(sample: bytes) -> bool:
    """A few are valid UTF-8. Many, or any among other bytes, mean UTF-16 or no text at all."""
    if b"\0" not in sample:
        return False
    as_utf8 = sample.decode(errors="ignore").encode().translate(None, _HIGH_BYTES_OF_UTF16)
    return len(sample) - len(as_utf8) > 1 + len(sample) // 10


def _is_mostly_utf8(data: bytes) -> bool:
    """As a log is that was cut inside a character. Other encodings seldom form its sequences."""
    text = data.decode(errors="replace")
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd")


def _decode_bytes(chunks: Iterator[bytes], given: str | None, findings: Findings) -> Iterator[str]:
    head = next(chunks, b"")
    given = given and codecs.lookup(given).name
    is_marked = head.startswith(_MARKS)
    if is_marked:
        given = None
    elif given in _WIDE:  # Python's decoders insist on a mark.
        given += "-be" if head[::2].count(0) > head[1::2].count(0) else "-le"
    findings.encoding = given or "utf-8"
    if _has_many_nuls(sample := head[:HEAD_BYTES]) and not findings.encoding.startswith(_WIDE):
        found = _detect(sample)
        if found.startswith(_WIDE) and not given:
            findings.encoding, findings.is_guess = found, not is_marked

    decoder = codecs.getincrementaldecoder(findings.encoding)()
    # The first chunk that is not ASCII settles the encoding, however late it comes.
    is_settled = bool(given) or findings.encoding != "utf-8" or head.startswith(codecs.BOM_UTF8)
    line = 1
    for chunk in itertools.chain([head], chunks, [b""]):
        pending, flags = decoder.getstate()
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            if given:
                raise UnreadableError(f"not valid {given}") from error
            data = pending + chunk
            decoder.setstate((b"", flags))
            if not is_settled and not _is_mostly_utf8(data):
                findings.encoding = _detect(data[max(error.start - HEAD_BYTES, 0) :])
                findings.is_guess = not is_marked
                decoder = codecs.getincrementaldecoder(findings.encoding)()
            decoder.errors = "replace"
            text = decoder.decode(data, final=not chunk)
        if decoder.errors == "replace" and "\ufffd" in text:
            if not findings.replaced:
                findings.first_replaced_line = line + text.count("\n", 0, text.index("\ufffd"))
            findings.replaced += text.count("\ufffd")
        is_settled = is_settled or not text.isascii()
        line += text.count("\n")
        yield text
