"""The place of a cursor, and which texts can be inserted there without breaking what is around.

Nothing here knows a language. Where that leaves a doubt, a suggestion ends too early.
"""

import functools
import re
from collections.abc import Callable, Sequence

from fastweight._text.names import NAME, mentions

_WORD = rb"[\w\x80-\xff]"
_CLOSER_OF = {pair[:1]: pair[1:] for pair in (b"()", b"[]", b"{}", b"<>", b'""', b"''", b"``")}
_QUOTES = (b'"', b"'", b"`")
_TRAILING_COMMENT = re.compile(rb"\s(?:#|//|/\*|--)\s.*")
# Braces are left out, since a block may have been opened above all that an editor sends.
_ROUND_OR_SQUARE = re.compile(rb"[][()]")
_NEARBY, _LONGEST_NAME = 1 << 14, 256
# Read backwards: three times a longer piece, or six times a short one. A ruled line is no loop.
_LOOP = re.compile(rb"(?!([-=*#~/_\s])\1{5})(?:(.{3,}?)\2{2,}|(..?)\3{5,})")
_SHORTEST_LOOP, _LONGEST_LOOP = 12, 240


class RestOfLine:
    """The text after a cursor on its line. An insertion before it must be balanced in itself."""

    def __init__(self, text: bytes, typed: bytes) -> None:
        self.text = text
        self._escaped = (len(typed) - len(typed.rstrip(b"\\"))) % 2
        """1 if a backslash before the cursor escapes the first character of the insertion."""
        self.has_words = bool(re.search(_WORD, _TRAILING_COMMENT.sub(b"", text)))
        self.opening = next(re.finditer(rb"\s*(?:%b+\W?|\S)" % _WORD, text))[0]
        first = self.opening.strip()
        # In a string only its own quote is one. Elsewhere, Rust's lifetimes are none.
        quotes = first if first in _QUOTES else rb"""["`]|(?<![&<])'"""
        angles = rb"|<|(?<![-=])>" if first == b">" else b""
        self._marks = re.compile(rb"\\.?|[][(){}]|" + quotes + angles)

    def limit(self, text: bytes) -> int:
        """Where a text meets this one or closes what it did not open, or else -1."""
        return self._scan(text)[0]

    def is_left_open_by(self, text: bytes) -> bool:
        return self._scan(text)[1]

    def _scan(self, text: bytes) -> tuple[int, bool]:
        awaited, outside_from = list[bytes](), self._escaped
        for found in self._marks.finditer(text, self._escaped):
            if not awaited and 0 <= (met := text.find(self.opening, outside_from)) <= found.start():
                return met, False
            if awaited[-1:] == [mark := found[0]]:
                awaited.pop()
            elif mark in _CLOSER_OF:
                awaited.append(_CLOSER_OF[mark])
            elif mark == b"\\":  # It would escape what follows the cursor.
                return -1, True
            elif len(mark) == 1:
                return found.start(), bool(awaited)
            outside_from = found.end()
        return (-1, True) if awaited else (text.find(self.opening, outside_from), False)


class SpareClosers:
    """At the end of a line: the brackets that are open above, and are not closed just below."""

    def __init__(self, above: bytes, below: bytes) -> None:
        self._spare = {b")": 0, b"]": 0}
        for mark in _ROUND_OR_SQUARE.findall(above):
            closer = _CLOSER_OF.get(mark, mark)
            self._spare[closer] = max(0, self._spare[closer] + (-1 if mark == closer else 1))
        opened_below = dict.fromkeys(self._spare, 0)
        for mark in _ROUND_OR_SQUARE.findall((b"\n" + below).partition(b"\n\n")[0]):
            if mark in _CLOSER_OF:
                opened_below[_CLOSER_OF[mark]] += 1
            elif opened_below[mark]:
                opened_below[mark] -= 1
            else:
                self._spare[mark] = max(0, self._spare[mark] - 1)

    def limit(self, text: bytes) -> int:
        """Where a text closes one too many, or else -1."""
        spare = self._spare.copy()
        for found in _ROUND_OR_SQUARE.finditer(text):
            closer = _CLOSER_OF.get(found[0], found[0])
            spare[closer] += -1 if found[0] == closer else 1
            if spare[closer] < 0:
                return found.start()
        return -1


class Gap:
    """Texts are UTF-8 here, since a token may hold a part of a character."""

    def __init__(
        self,
        prefix: str,
        suffix: str,
        stops: Sequence[str] = (),
        has_name: Callable[[str], bool] | None = None,
    ) -> None:
        """With `has_name`, a name can be inserted only if that or the text around knows it."""
        self._is_known = has_name and functools.cache(
            lambda name: has_name(name) or mentions(prefix, name) or mentions(suffix, name)
        )
        rest, _, below = suffix[:_NEARBY].encode().partition(b"\n")
        self._above, self.lines_below = prefix[-_NEARBY:].encode(), below
        self.lines_above, _, self.typed = self._above.rpartition(b"\n")
        self._stops = [x.encode() for x in stops]
        self._line_below = self.lines_below.lstrip().partition(b"\n")[0].strip()
        self._rest = RestOfLine(rest, self.typed) if rest.strip() else None
        self._brackets = self._rest or SpareClosers(self._above, self.lines_below)
        self.is_auto_indent = self.typed.isspace()
        self.is_before_words = self._rest is not None and self._rest.has_words
        """Then only a text that leads up to them can be told from one that breaks the line."""
        adjoining = re.match(r"[ \t]*(\n[ \t]*\S.{0,80}(?:\n.{0,80})?)", suffix)
        self.next_lines = adjoining[1] if adjoining else ""
        """How the text goes on after this line, unless a blank line sets that apart."""

    def end_of(self, text: bytes) -> int | None:
        """How much of a text fills the gap, if it reaches that far."""
        end = self._limit(text, b"\n", b"\r")
        if end is not None and self._rest and self._rest.has_words:
            return end if text.startswith(self._rest.opening, end) else None
        return end

    def rules_out(self, text: bytes) -> bool:
        """Whether nothing that begins with this text can be inserted."""
        if self._limit(text, b"\r", *([b"\n"] if self._rest else [])) is not None:
            return True
        *earlier, last = self._lines(text)
        earlier = [line for line in earlier if line]
        if self._line_below in earlier or len(set(earlier)) < len(earlier):
            return True
        return bool(text) and self._ends_in_a_loop(last)

    def takes(self, text: bytes) -> bool:
        """Whether the text can be inserted as it is."""
        is_text = bool(text.strip()) and "\ufffd" not in text.decode(errors="replace")
        if not is_text or (self._rest and self._rest.is_left_open_by(text)):
            return False
        return not (self.rules_out(text) or self.repeats_a_line(text) or self._invents_a_name(text))

    def repeats_a_line(self, text: bytes) -> bool:
        """Whether it ends by completing a copy of the line below, or of one of its own."""
        *earlier, last = self._lines(text + (self._rest.text if self._rest else b""))
        return bool(last) and last in (self._line_below, *earlier)

    def _invents_a_name(self, text: bytes) -> bool:
        if not self._is_known:
            return False
        typed, rest = self.typed[-_LONGEST_NAME:], self._rest.text if self._rest else b""
        before, own, after = (x.decode(errors="replace") for x in (typed, text, rest))
        start, stop = len(before), len(before + own)
        found = NAME.finditer(before + own + after[:_LONGEST_NAME])
        return not all(self._is_known(x[0]) for x in found if x.end() > start and x.start() < stop)

    def _lines(self, text: bytes) -> list[bytes]:
        return [line.strip() for line in (self.typed + text).split(b"\n")]

    def _limit(self, text: bytes, *line_ends: bytes) -> int | None:
        """Where a text comes to a stop, or to something that is there already."""
        ends = [self._brackets.limit(text), *map(text.find, (*line_ends, *self._stops))]
        return min((end for end in ends if end >= 0), default=None)

    def _ends_in_a_loop(self, line: bytes) -> bool:
        """A repetition that is written out nearby is meant, as is a round number."""
        if not (found := _LOOP.match(line[: -_LONGEST_LOOP - 1 : -1])):
            return False
        loop, is_stutter = found[0][::-1], found[3] is not None and not found[3].isdigit()
        is_nearby = loop in self._above or loop in self.lines_below
        is_meant = is_nearby and len(loop) < _LONGEST_LOOP / 2
        return not is_meant and (is_stutter or len(loop) >= _SHORTEST_LOOP)
