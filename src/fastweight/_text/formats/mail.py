"""Reads the bodies of mail messages, decoded and without their attachments."""

import email
import email.errors
import io
import itertools
import re
from collections.abc import Iterator
from email.message import Message

from fastweight._text import records
from fastweight._text.compression import CHUNK_BYTES, ChunkFile
from fastweight._text.decoding import Findings, decode
from fastweight._text.formats.web_pages import html_to_text
from fastweight._text.read_options import ReadOptions
from fastweight._text.records import Record
from fastweight._text.skip_log import MissingExtraError, UnreadableError
from fastweight._text.source import SourceFile

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# Writers escape a body's "From " unreliably, so a message starts only where a date follows it,
# where a header follows it and it is no sentence, or where only a message has that header.
_DATED = re.compile(
    rb"From (?=.* (Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) )(?=.* \d{4}\b)"
    rb"\S.{0,300} \d?\d:\d\d\b.{0,60}\n"
)
_UNDATED = re.compile(rb"From ((-|\S{1,300}@\S{1,300}|MAILER-DAEMON)( .{0,40}\d{4}.{0,40})?)?\s*\Z")
_HEADER = re.compile(rb"[!-9;-~]+:")
_TRANSPORT_HEADER = re.compile(rb"(?i:X-Mozilla-Status|X-Account-Key|Return-Path|Delivered-To):")
_DELETED = re.compile(r"[0-9a-f]{3}[89a-f]", re.IGNORECASE)  # Thunderbird's flags, with bit 3 set.
_ESCAPED_FROM = re.compile(rb">+From ")
_DAMAGE = (
    email.errors.CloseBoundaryNotFoundDefect,
    email.errors.StartBoundaryNotFoundDefect,
    email.errors.NoBoundaryInMultipartDefect,
    email.errors.InvalidBase64LengthDefect,
)


def starts_as_mbox(head: bytes) -> bool:
    head = next(_with_line_feeds(iter([head])))
    first, end, rest = head.removeprefix(_BYTE_ORDER_MARK).lstrip().partition(b"\n")
    return _HEADER.match(rest) is not None and _is_separator(first + end, rest)


def starts_as_thunderbird(head: str) -> bool:
    """Its mailboxes are named as the user's folders are, so a name may seem to have a suffix."""
    return head.startswith("From ") and "\nX-Mozilla-Status:" in head[:1000].partition("\n\n")[0]


def _with_line_feeds(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Mailboxes from old Macs end their lines with CR alone."""
    head = next(chunks, b"")
    whole = itertools.chain([head], chunks)
    return whole if b"\n" in head else (chunk.replace(b"\r", b"\n") for chunk in whole)


def _is_separator(line: bytes, following: bytes) -> bool:
    return line.startswith(b"From ") and bool(
        _DATED.match(line)
        or (_UNDATED.match(line) and _HEADER.match(following))
        or _TRANSPORT_HEADER.match(following)
    )


def read_mbox(file: SourceFile) -> Iterator[Record]:
    """`mailbox.mbox` needs a file on disk, and splits at every line that starts with "From "."""
    head = next(file.chunks(), b"")
    if head.strip() and not starts_as_mbox(head):
        raise UnreadableError('not an mbox file: it does not start with a "From " line')
    for number, data in enumerate(_split_mbox(file), 1):
        try:
            yield from _records(f"message {number}", data, file)
        except UnreadableError as error:
            yield Record(f"message {number}", None, len(data), str(error))


def _split_mbox(file: SourceFile) -> Iterator[bytes]:
    stream = io.BufferedReader(ChunkFile(_with_line_feeds(file.chunks())), CHUNK_BYTES)
    message: bytearray | None = None
    lines = iter(lambda: stream.readline(CHUNK_BYTES), b"")
    for line, following in itertools.pairwise(itertools.chain(lines, [b""])):
        if message is None:  # Up to the first "From " line, which has been checked.
            message = bytearray() if b"From " in line else None
        elif _is_separator(line, following):
            yield _without_last_blank_line(message)
            message = bytearray()
        elif len(message) <= records.MAX_RECORD_CHARS:
            message += line[1:] if line.startswith(b">") and _ESCAPED_FROM.match(line) else line
    if message is not None:
        yield _without_last_blank_line(message)


def _without_last_blank_line(message: bytearray) -> bytes:
    extra = 2 if message.endswith(b"\r\n\r\n") else 1 if message.endswith(b"\n\n") else 0
    return bytes(message[: len(message) - extra])


def read_message(file: SourceFile) -> Iterator[Record]:
    data = bytearray()
    for chunk in file.chunks():
        data += chunk
        if len(data) > records.MAX_RECORD_CHARS:
            break
    if data:
        yield from _records("", bytes(data).removeprefix(_BYTE_ORDER_MARK), file)


def _records(place: str, data: bytes, file: SourceFile) -> list[Record]:
    """One, or none for a message that only waits for its mailbox to be compacted."""
    if len(data) >= records.MAX_RECORD_CHARS:
        raise UnreadableError(f"a message of over {records.MAX_RECORD_CHARS:,} bytes")
    try:
        message = email.message_from_bytes(data)
        if not message.keys():
            raise UnreadableError("not a mail message: it has no headers")
        if place and _DELETED.match(str(message["X-Mozilla-Status"])):
            file.left_out["deleted messages"] += 1
            return []
        text = "\n".join(filter(str.strip, _bodies(message, file)))
    except RecursionError as error:
        raise UnreadableError("a message whose parts are nested too deep") from error
    except (TypeError, ValueError) as error:  # `email` raises these on some malformed headers.
        raise UnreadableError(f"a damaged message ({error})") from error
    except MissingExtraError as error:
        raise MissingExtraError(f"has only HTML, and {error}") from error
    if any(isinstance(defect, _DAMAGE) for part in message.walk() for defect in part.defects):
        if not text or any(map(_is_undecoded, message.walk())):
            raise UnreadableError("a damaged message")
        file.skip_log.skip(file.source.path, f"{place or 'message'}: its end is cut off")
    return [Record(place, text, len(data))]


def _is_undecoded(part: Message) -> bool:
    return any(isinstance(each, email.errors.InvalidBase64LengthDefect) for each in part.defects)


def _bodies(part: Message, file: SourceFile) -> Iterator[str]:
    kind = part.get_content_type()
    if part.get_content_disposition() == "attachment" or part.get_filename():
        file.left_out["mail attachments"] += 1
    elif part.is_multipart():
        children: list[Message] = part.get_payload()  # type: ignore[assignment]
        if kind == "multipart/alternative":  # The plainest comes first, but may be left blank.
            children.sort(key=lambda child: child.get_content_type() != "text/plain")
            texts = ("\n".join(_bodies(child, file)) for child in children)
            yield next(filter(str.strip, texts), "")
        else:
            for child in children:
                yield from _bodies(child, file)
    elif kind in ("text/plain", "text/html"):
        text = _decode_body(part, file)
        yield html_to_text(text) if kind == "text/html" else text
    else:
        file.left_out["mail attachments"] += 1


def _decode_body(part: Message, file: SourceFile) -> str:
    if transfer := part["Content-Transfer-Encoding"]:  # `email` misses one with a space after it.
        part.replace_header("Content-Transfer-Encoding", str(transfer).strip())
    data: bytes = part.get_payload(decode=True)  # type: ignore[assignment]
    try:
        charset = part.get_content_charset("ascii")
        return data.decode("cp1252" if charset == "iso-8859-1" else charset)  # As mailers mean it.
    except (LookupError, ValueError):  # Mailers often name no character set, or the wrong one.
        findings = Findings()
        text = "".join(decode(iter([data]), ReadOptions(raw=True), findings))
        if findings.is_guess or findings.replaced:
            file.notice(
                "guessed encodings",
                f"A message in {file.name} does not fit the character set that it names, and is "
                f"read as {findings.encoding}.",
            )
        return text
