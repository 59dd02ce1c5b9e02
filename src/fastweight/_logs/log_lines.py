"""Cuts a log into lines, and finds the text that each is judged by."""

from collections.abc import Iterable, Iterator

from fastweight._logs.events import Events, Role
from fastweight._logs.fields import split_fields, tidied, without_colours
from fastweight._logs.places import Tally
from fastweight._text import fields
from fastweight._text.formats.json_files import parse_json

LONGEST_LINE = 1 << 16
"""In characters. The rest of a longer line is not judged."""
_MOST_LINES_IN_A_BATCH = 512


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
    return without_colours(line[: LONGEST_LINE + 1])


def is_json(line: str) -> bool:
    return line.startswith(('{"', '{ "'))


def message_of(line: str) -> str:
    """For a model that was trained on one field of JSON records: that which holds their text."""
    texts = fields.sample_fields([parse_json(line)[0]])
    usual = [path for path in texts if fields.is_usual(path) or path[-1:] in (("msg",), ("log",))]
    if not (paths := usual or fields.prose_fields(texts)):
        return line
    text = max((texts[path][0] for path in paths), key=len)
    return tidied(without_colours(text).encode(errors="replace").decode())


def add_lines(tally: Tally, lines: Iterable[str]) -> None:
    events = Events()
    for line in lines:
        if events.role_of(line) is not Role.FRAME:
            tally.add(split_fields(text := tidied(line)))
            tally.has_json |= is_json(text)
