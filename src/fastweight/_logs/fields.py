"""Parts a log's line into words, which tell its kind, and values: times, ids and numbers."""

import functools
import re
from typing import NamedTuple

EDGE = ""
"""The word before a line's first, and after its last."""
ANY = "*"
_LONGEST_WORD = 256

# Whatever else is learned, what `grep -i error` would have shown is never taken for a name or id.
_TROUBLE = re.compile(
    r"error|exception|fail|fatal|panic|warn|denied|refused|rejected|killed|abort|crash|corrupt"
    r"|timeout|expired|invalid|unreachable|unavailable|unhealthy|critical|severe|offline|segfault"
    r"|deadlock|terminated|n't$|^(?:err|crit|emerg|alert|no|not|never|down|dead|died|lost|stuck|oom)$"
)

_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese: each character is a word.
_LETTER = rf"[^\x00-\x20\"'(),:;<=>\[\]{{|}}*#!?`~^&\s\u3000-\u303f\uff00-\uff65{_UNSPACED}]"
# In any language, a month or a weekday is known by where it stands. A level is in capitals.
_NAME = r"[^\W\d_][^\W\d_A-Z]{1,12}+\.?"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:(?:|s|nes|rs|ur)day)?\b"
_MONTH = r"""(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)
    (?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b"""
_BEFORE_CLOCK = r"(?= [,:]?\ *+ \d\d?:\d\d )"
_DAY_FIRST = rf"\d\d? \.?[ /] (?:de\ )? {_NAME} (?: [ /] (?:de\ )? \d{{4}} )? {_BEFORE_CLOCK}"
_MONTH_FIRST = rf"{_NAME} \ ++ \d\d? (?: ,?\ \d{{4}} )? {_BEFORE_CLOCK}"
_FROM_A_DIGIT = rf"""
    (?: \d{{4}}-\d\d-\d\d[T ] )? \d\d?:\d\d?(?::\d\d?)? (?:[.,]\d++)?+ (?: Z | \ ?[+-]\d\d:?\d\d )?
      (?![\w:]) (?: \ [AaPp][Mm]\b )?
      (?: \ (?: [CEMW]ES?T | A?[CEMP][SD]T | [BI]ST | GMT | UTC | NZ[SD]T )\b )?
    | {_DAY_FIRST} | \d\d?\ {_MONTH} | (?: \d{{4}}\ \d\d? | \d\d?月 ) \ ++\d\d? {_BEFORE_CLOCK}
    | \d++[年月日时時分秒]
"""
_VALUE = rf"""
    (?=\d) (?:{_FROM_A_DIGIT})
    | (?<![^\[]) (?![Ee]rr|[Ww]arn) {_NAME} ,?\ ++ (?: {_MONTH_FIRST} | {_DAY_FIRST} )
    | {_MONTH_FIRST} | {_WEEKDAY} | {_MONTH} (?: \ ++\d\d?\b(?![:.]\d) )?
    | 星期. | [日月火水木金土]曜日 | [上下]午 | 午[前後]
    | [0-9a-fA-F]{{0,4}}+ (?: :[0-9a-fA-F]{{0,4}}+ ){{2,64}}+ (?!\w)  # A hardware or IPv6 address.
    | \[(?<=\w\[)\d++\] | :(?<=\w:)\d++(?![\w.])  # A process, a port or a line of source.
    | [\w-]{{1,64}}+ (?: \.[\w-]{{1,64}}+ ){{1,9}}+ :\d++
    | [a-f]{{8,}}+\b | "Mozilla/[^"]{{0,500}}+"
"""
_PATH = r"""(?: [a-z]{2,9}:/ )? / (?: [^\s"',;()\[\]<>|\u3000-\u9fff\uff00-\uff65]++ | '\b )*+"""
_PLAIN = r"""(?<=[ "]) [g-z][a-z]*+ [ "=][^\d ]"""  # Most fields are such, and need no more tests.
_WORD = rf"{_PATH} | {_LETTER}++ (?:'(?<=\w')\b{_LETTER}++)?+ | [{_UNSPACED}]"
FIELD = re.compile(rf"(?: (?!{_PLAIN}) ({_VALUE}) | ({_WORD}) ) [ ,=()\]]*+", re.VERBOSE)
_NUMBERED_PART = re.compile(r"(?<![^/])[^/?\d]*+\d[^/?]*+|\?.*")
_DIGITS = re.compile(r"\d+")
_HAS_MEANING = re.compile(r"[^\x00-@\[-`{-\x7f]")


class Shape(NamedTuple):
    """What is left of a line without its values."""

    words: tuple[str, ...]
    """From EDGE to EDGE."""
    has_values: tuple[bool, ...]
    """After each word."""


class Fields(NamedTuple):
    shape: Shape
    values: list[tuple[int, int, str]]
    """Each with the index of the word before it, and how many values lie between them."""


def means_trouble(word: str) -> bool:
    return word[:1] != "/" and _TROUBLE.search(word.lower()) is not None


def word_in(field: str) -> str | None:
    """None for a value, and "" for mere punctuation."""
    return _word_in(field[:_LONGEST_WORD])


@functools.lru_cache(1 << 12)
def _word_in(field: str) -> str | None:
    field = field.rstrip(".:")
    if not _DIGITS.search(field):
        return field if _HAS_MEANING.search(field) and "?" not in field else _path_in(field) or ""
    if field[0] == "/" or "://" in field:
        return _path_in(field)
    return _DIGITS.sub(ANY, field) if means_trouble(field) else None


def _path_in(field: str) -> str | None:
    path = _NUMBERED_PART.sub(ANY, field)
    return path if _HAS_MEANING.search(path) or path == "/" else None


def split_fields(line: str) -> Fields:
    words, has_values, values, between = [EDGE], [], [], 0
    for value, field in FIELD.findall(line):
        if word := None if value else _word_in(field[:_LONGEST_WORD]):
            words.append(word)
            has_values.append(between > 0)
            between = 0
        elif word is None:
            values.append((len(words) - 1, between, value or field.rstrip(".")))
            between += 1
    return Fields(Shape((*words, EDGE), (*has_values, between > 0, False)), values)
