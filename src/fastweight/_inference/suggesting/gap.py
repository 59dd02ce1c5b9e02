"""The place of a cursor, and which texts can be inserted there without breaking what is around."""

import re
from collections.abc import Sequence

from fastweight._inference.suggesting.brackets import RestOfLine, SpareClosers

_NEARBY = 1 << 14
# Read backwards: three times a longer piece, or six times a short one. A ruled line is no loop.
_LOOP = re.compile(rb"(?!([-=*#~/_\s])\1{5})(?:(.{3,}?)\2{2,}|(..?)\3{5,})")
_SHORTEST_LOOP, _LONGEST_LOOP = 12, 240


class Gap:
    """Texts are UTF-8 here, since a token may hold a part of a character."""

    def __init__(self, prefix: str, suffix: str, stops: Sequence[str] = ()) -> None:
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
        return not self.rules_out(text) and not self.repeats_a_line(text)

    def repeats_a_line(self, text: bytes) -> bool:
        """Whether it ends by completing a copy of the line below, or of one of its own."""
        *earlier, last = self._lines(text + (self._rest.text if self._rest else b""))
        return bool(last) and last in (self._line_below, *earlier)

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
