"""Bytes to text: tells binary files from text, finds the encoding, and unifies line ends."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import BinaryError, UnreadableError

SAMPLE_BYTES = 1 << 16

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_BINARY_MAGIC = (b"%PDF-", b"\x89PNG", b"\xff\xd8\xff", b"PK\x03\x04", b"\x7fELF", b"!<arch>\n")
# Backspace, tab, line ends, form feed and escape are at home in text and logs.
_CONTROLS = bytes([*range(0x08), *range(0x0E, 0x1B), *range(0x1C, 0x20)])
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
# What other code pages look like when read as Windows-1252: long runs, or signs inside words.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4,}|[A-Za-z][\xa1-\xac\xb1-\xb3\xb9\xbc-\xbf][a-z]")


@dataclass
class Findings:
    """What decoding one file brought to light."""

    guessed_encoding: str | None = None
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


def _decode_bytes(chunks: Iterator[bytes], given: str | None, findings: Findings) -> Iterator[str]:
    head = next(chunks, b"")
    sample = head[:SAMPLE_BYTES]
    if marked := next((name for bom, name in _BOMS if head.startswith(bom)), None):
        given = None  # One --encoding serves many files, and a mark leaves nothing to guess.
    elif given and codecs.lookup(given).name == "utf-16":
        given = _guess_utf16(sample) or "utf-16-le"  # Python's decoder insists on a mark.
    encoding = marked or given
    if encoding is None:
        encoding = findings.guessed_encoding = _guess_utf16(sample)
    if encoding is None or "\n".encode(encoding) == b"\n":
        _refuse_binary(sample)

    decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
    # While all is ASCII, the file can still turn out to be in any encoding that extends it.
    undecided = encoding is None
    line = 1
    for chunk, final in itertools.chain(
        [(head, False)], ((c, False) for c in chunks), [(b"", True)]
    ):
        state = decoder.getstate()
        try:
            text = decoder.decode(chunk, final)
        except UnicodeError as error:
            data = state[0] + chunk
            decoder.setstate((b"", state[1]))
            if undecided and not _is_mostly_utf8(data):
                # A live pipe may give no more for now, so guess from what is here.
                findings.guessed_encoding = _guess_legacy(data)
                decoder = codecs.getincrementaldecoder(findings.guessed_encoding)()
            elif given:
                raise UnreadableError(f"not valid {given}") from error
            decoder.errors = "replace"
            text = decoder.decode(data, final)
            undecided = False
        if decoder.errors == "replace" and "\ufffd" in text:
            if not findings.replaced:
                findings.first_replaced_line = line + text.count("\n", 0, text.index("\ufffd"))
            findings.replaced += text.count("\ufffd")
        undecided = undecided and text.isascii()
        line += text.count("\n")
        yield text


def _refuse_binary(sample: bytes) -> None:
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    share = controls / max(len(sample), 1)
    if (
        sample.startswith(_BINARY_MAGIC)
        or sample[257:263] in (b"ustar\0", b"ustar ")
        or share > 0.5
        or (share > 0.1 and controls > 16)
        or (share > 0.01 and not _is_mostly_utf8(sample))
    ):
        raise BinaryError("binary file")


def _is_mostly_utf8(data: bytes) -> bool:
    """Other encodings seldom form UTF-8 sequences by chance, so this is UTF-8, perhaps damaged."""
    text = data.decode(errors="replace")
    invalid = text.count("\ufffd") - data.count("\ufffd".encode())
    return len(text) - len(text.encode("ascii", errors="ignore")) >= 2 * invalid


def _guess_utf16(sample: bytes) -> str | None:
    """Without a byte order mark, UTF-16 shows as a zero beside every ASCII character."""
    if b"\0" not in sample or len(sample) < 8:
        return None
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) < max(4, len(sample) // 16, 8 * min(even, odd)):
        return None
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(sample)
    except UnicodeError:
        return None
    odd_ones = sum(not (char.isprintable() or char.isspace()) for char in text)
    # Arrays of small 16-bit numbers have the zeros too, but no words.
    is_text = odd_ones <= len(text) // 20 and (" " in text or "\n" in text or text.isascii())
    return encoding if is_text else None


def _guess_legacy(data: bytes) -> str:
    first = _NOT_ASCII.search(data)
    start = data.rfind(b"\n", 0, first.start()) + 1 if first else 0
    start = max(start, first.start() - 1024) if first else 0
    sample = data[start : start + SAMPLE_BYTES]
    # charset-normalizer mistakes Western text with few accents for other code pages.
    foreign = sum(map(len, _NOT_WESTERN.findall(sample)))
    fits = "\ufffd" not in sample.decode("cp1252", errors="replace")
    if fits and foreign <= max(4, len(_NOT_ASCII.findall(sample)) // 5):
        return "cp1252"
    import charset_normalizer

    whole_lines = sample[: sample.rfind(b"\n") + 1] or sample
    best = charset_normalizer.from_bytes(whole_lines).best()
    if best is not None and not best.encoding.startswith(("utf", "ascii")):
        return best.encoding
    if fits:
        return "cp1252"
    raise UnreadableError("not text in a known encoding; if it is text, give --encoding")
