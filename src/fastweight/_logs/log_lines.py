"""Cuts a log into lines, and finds the text that each is judged by."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from fastweight._logs.events import Events, Role
from fastweight._logs.fields import split_fields
from fastweight._logs.places import Tally
from fastweight._text import fields
from fastweight._text.formats.json_files import parse_json

LONGEST_LINE = 1 << 16
"""In characters. The rest of a longer line is not judged."""
_MOST_LINES_IN_A_BATCH = 512

# The second and third spellings of an escape are rsyslog's and JSON's.
_COLOURS = re.compile(
    r"(?:\x1b|#033|\\u001[bB])(?:\[[0-?]*+[ -/]*+[@-~]|\([AB0]|\][^\a\x1b]{0,999}(?:\a|\x1b\\))|\0"
)
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')
_GLOG = re.compile(r"[IWEF](?=\d{4} \d\d:)")
_GLOG_LEVELS = {"I": "INFO ", "W": "WARN ", "E": "ERROR ", "F": "FATAL "}


def batches(pieces: Iterable[str]) -> Iterator[list[str]]:
    """The lines that have arrived, without colours. None waits for another."""
    pending = ""
    for piece in pieces:
        *lines, pending = (pending + piece).split("\n")
        pending = pending[: LONGEST_LINE + 1]
        for start in range(0, len(lines), _MOST_LINES_IN_A_BATCH):
            yield list(map(_cleaned, lines[start : start + _MOST_LINES_IN_A_BATCH]))
    if pending:
        yield [_cleaned(pending)]


def _cleaned(line: str) -> str:
    return _COLOURS.sub("", line[: LONGEST_LINE + 1])


def is_json(line: str) -> bool:
    return line.lstrip().startswith(('{"', '{ "'))


class Contents:
    """Takes one log's lines in their order."""

    def __init__(self, only_messages: bool) -> None:
        """`only_messages` is for a model that was trained on one field of JSON records."""
        self._events, self._only_messages = Events(), only_messages

    def of(self, line: str) -> tuple[Role, str]:
        if line.startswith('{"log":"') or (self._only_messages and is_json(line)):
            line = _message_of(line)  # The first is how Docker stores what a program prints.
        role = self._events.role_of(line)
        if "\\" in line and is_json(line):
            line = _JSON_STRING.sub(_unescaped, line)
        elif _GLOG.match(line):
            line = _GLOG_LEVELS[line[0]] + line[1:]
        return role, unicodedata.normalize("NFC", " ".join(line.split()))


def _message_of(line: str) -> str:
    texts = fields.sample_fields([parse_json(line)[0]])
    usual = [path for path in texts if fields.is_usual(path) or path[-1:] in (("msg",), ("log",))]
    if not (paths := usual or fields.prose_fields(texts)):
        return line
    return _without_frames(max((texts[path][0] for path in paths), key=len).rstrip("\r\n"))


def _unescaped(string: re.Match[str]) -> str:
    text = parse_json(string[0])[0] if "\\" in string[0] else None
    return f'"{_without_frames(text)}"' if isinstance(text, str) else string[0]


def _without_frames(text: str) -> str:
    """A record's field may hold a whole stack trace."""
    lines, events = _cleaned(text).encode(errors="replace").decode().split("\n"), Events()
    return " ".join(x for x in lines if len(lines) == 1 or events.role_of(x) is not Role.FRAME)


def add_lines(tally: Tally, lines: Iterable[str], only_messages: bool = False) -> None:
    for role, text in map(Contents(only_messages).of, lines):
        if role is not Role.FRAME:
            tally.add(split_fields(text))
            tally.has_json |= is_json(text)
