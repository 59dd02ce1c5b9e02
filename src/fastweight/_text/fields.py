"""Finds the field of a record that holds its text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fastweight._errors import InputError
from fastweight._text.skip_log import printable

MAX_RECORD_CHARS = 64 << 20
USUAL_NAMES = frozenset({"text", "content", "contents", "body", "document", "message", "code"})

FieldPath = tuple[str, ...]
_PROSE = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[^\x00-\u2e7f]{4}")


class Record(NamedTuple):
    place: str
    """Where it is in its file: "line 12" or "row 12"."""
    value: Any
    size: int
    problem: str | None = None


def record_too_large(name: str, place: str) -> InputError:
    return InputError(
        f"{printable(name)}, {place}: a record is longer than {MAX_RECORD_CHARS:,} characters, or "
        "is never closed. Fix it, or save it as a plain text file, which may have any size."
    )


def fold(name: str) -> str:
    """Names match whatever their letter case, padding and word separator."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def string_fields(values: Iterable[Any]) -> dict[FieldPath, list[str]]:
    """The strings in some records, by field. A record that is itself a string has the path ()."""
    fields = defaultdict(list)
    for value in values:
        for path, text in _strings(value, ()):
            fields[path].append(text)
    return fields


def _strings(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict) and len(path) < 8:
        for key, item in value.items():
            yield from _strings(item, (*path, key))


def find_field(fields: dict[FieldPath, list[str]], name: str) -> FieldPath | None:
    matches = [path for path in fields if fold(".".join(path)) == fold(name)]
    return min(matches, key=lambda path: ".".join(path) != name, default=None)


def guess_field(fields: dict[FieldPath, list[str]]) -> FieldPath | None:
    """The one obvious field, if there is one."""
    if (named_text := find_field(fields, "text")) is not None:
        return named_text
    worded = [path for path, texts in fields.items() if any(map(_has_letter, texts))]
    prose = [path for path in worded if _is_prose(fields[path])]
    longest = max(worded, key=lambda path: sum(map(len, fields[path])), default=None)
    usual = [path for path in prose or worded if is_usual(path)]
    return longest if [longest] in (worded, prose, usual) else None


def is_usual(path: FieldPath) -> bool:
    return bool(path) and fold(path[-1]) in USUAL_NAMES


def _has_letter(text: str) -> bool:
    return any(map(str.isalpha, text))


def _is_prose(texts: list[str]) -> bool:
    filled = [text[:200] for text in texts if text.strip()]
    return 2 * sum(bool(_PROSE.search(text)) for text in filled) >= len(filled)


def get_field(value: Any, path: FieldPath) -> Any:
    """What a record has at `path`, or None."""
    for key in path:
        if not isinstance(value, dict):
            return None
        if key not in value:
            key = next((other for other in value if fold(other) == fold(key)), key)
        value = value.get(key)
    return value


def list_fields(fields: Iterable[FieldPath]) -> str:
    names = [repr(".".join(path)[:40]) for path in fields if path]
    return ", ".join(names[:20]) + ", ..." * (len(names) > 20) or "none that hold text"
