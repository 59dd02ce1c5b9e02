"""Learns from normal lines which places in a line vary, and which have only a few values."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fastweight._logs.fields import ANY, EDGE, Fields, Shape

LONGEST_NAME = 3
"""In words."""
_MANY_NAMES = 8
"""More than a program has levels, or a protocol has usual verbs."""
_FEWEST_SEEN_ONCE, _SHARE_SEEN_ONCE = 3, 0.2
_MOST_CODES, _MOST_OTHER_NUMBERS, _SIGHTINGS_PER_CODE = 40, 12, 8
_FEWEST_SIGHTINGS = 20

# However many different words follow one of these, each says that something else has happened.
_BEFORE_NEWS = re.compile(
    r"(?:^|[\W_])(?:msg|message|event|level|severity|status|state|result|outcome|reason|err|error"
    r"|exception)$",
    re.IGNORECASE,
)
BEFORE_CODE = re.compile(
    r"(?:status|code|errno|^(?:rc|exit|signal|result|err|error))$", re.IGNORECASE
)
_BEFORE_MEASURE = re.compile(
    r"(?:id|thread|process|line|lineno|took|time|duration|latency|elapsed|size|bytes|ms)$",
    re.IGNORECASE,
)
_UNIT = re.compile(r"[mnuµ]?s|(?:milli)?sec(?:ond)?s?|min(?:ute)?s?|bytes|[kmg]i?b", re.IGNORECASE)
_SHORT_NUMBER = re.compile(r"-?\d{1,3}")


class Place(NamedTuple):
    """Of a value."""

    word_before_name: str
    """Where `word` is a name, which says little."""
    word: str
    values_between: int


class Tally:
    """All that is kept of normal lines. It grows with their variety, and not with their number."""

    def __init__(self) -> None:
        self.shapes: Counter[Shape] = Counter()
        self.values: defaultdict[tuple[str, str, int], Counter[str]] = defaultdict(Counter)
        """By the two words before them and their order. It stops counting at too many for codes."""
        self.has_json = False
        self.is_of_records = False
        """Whether its lines were documents of their own."""

    def add(self, fields: Fields) -> None:
        self.shapes[fields.shape] += 1
        words = fields.shape.words
        for index, between, value in fields.values:
            if len(seen := self.values[words[index - 1], words[index], between]) <= _MOST_CODES:
                seen[value] += 1


def place_of(word_before: str, word: str, values_between: int) -> Place:
    """A status means the same for every page and verb, and a rare one has too few to learn from."""
    if word == ANY or word[:1] == "/":
        return Place("" if word_before.isupper() else word_before, ANY, values_between)
    return Place("", word, values_between)


def may_be_one_name(words: Sequence[str]) -> bool:
    """Several words must be capitalised, or be characters of Chinese or Japanese."""
    return len(words) == 1 or all(x.istitle() or (len(x) == 1 and x >= "\u3040") for x in words)


def varying_places(shapes: Counter[Shape]) -> tuple[dict[str, set[str]], set[str]]:
    """For each word that any name may follow, the words that may come next. Also the names seen."""
    gaps: defaultdict[tuple[str, str], Counter[tuple[str, ...]]] = defaultdict(Counter)
    followers = defaultdict(set)
    for shape, count in shapes.items():
        for before, name, after in _possible_names(shape.words):
            gaps[before, after][name] += count
            followers[before, name].add(after)
    after_names: dict[str, set[str]] = {}
    names = set()
    for (before, _), seen in gaps.items():
        if _varies(seen) and not _BEFORE_NEWS.search(before):
            # What has followed one host or user may follow any.
            after_names.setdefault(before, set()).update(*(followers[before, x] for x in seen))
            names |= {name[0] for name in seen if len(name) == 1}
    after_names.get(EDGE, set()).discard(EDGE)  # A whole line is no name.
    return after_names, names


def _possible_names(words: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...], str]]:
    for start in range(1, len(words) - 1):
        for stop in range(start + 1, min(start + LONGEST_NAME + 1, len(words))):
            if may_be_one_name(name := words[start:stop]):
                yield words[start - 1], name, words[stop]


def _varies(seen: Counter[tuple[str, ...]]) -> bool:
    """By Good and Turing, the share that was seen only once is the chance that the next is new."""
    if any(len({name[end] for name in seen}) == 1 for end in (0, -1)):
        return False  # As in "User Ada Left", the place is a narrower one.
    once = sum(count == 1 for count in seen.values())
    is_ever_new = once >= max(_FEWEST_SEEN_ONCE, _SHARE_SEEN_ONCE * seen.total())
    return is_ever_new or len(seen) >= _MANY_NAMES


def code_places(
    values: dict[Place, Counter[str]], shapes: Iterable[Shape]
) -> dict[Place, Counter[str]]:
    """Those of status codes and the like, where a new value is news."""
    before_unit = {
        place_of("", word, 0).word
        for words, has_values in shapes
        for word, has_value, after in zip(words, has_values, words[1:], strict=False)
        if has_value and _UNIT.fullmatch(after)
    }
    last = {place[:2]: place for place in sorted(values)}
    measures = {place for place in last.values() if place.word in before_unit}
    return {x: seen for x, seen in values.items() if x not in measures and _are_codes(x, seen)}


def _are_codes(place: Place, seen: Counter[str]) -> bool:
    if len(seen) > _MOST_CODES or seen.total() < _SIGHTINGS_PER_CODE * len(seen):
        return False
    if place.values_between == 0 and BEFORE_CODE.search(place.word):
        return True
    if place.values_between == 0 and _BEFORE_MEASURE.search(place.word):
        return False
    if seen.total() < _FEWEST_SIGHTINGS or not all(map(_SHORT_NUMBER.fullmatch, seen)):
        return False
    numbers = sorted(map(int, seen))
    if len(numbers) > _MOST_OTHER_NUMBERS:
        return "200" in seen and 100 <= numbers[0] <= numbers[-1] < 600  # A web server's.
    is_counter = len(numbers) > 2 and numbers[-1] - numbers[0] < 2 * len(numbers)
    return not is_counter
