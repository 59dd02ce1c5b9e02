"""The place of a cursor, and which texts can be inserted there without breaking what is around."""

import re
from collections.abc import Sequence

_WORD = rb"[\w\x80-\xff]"
_CLOSER_OF = {bytes([a]): bytes([b]) for a, b in (b"()", b"[]", b"{}", b'""', b"''", b"``")}
_BRACKETS = rb"""\\.|[][(){}"'`]"""
# Read backwards: three times a longer piece, or six times a short one. A ruled line is no loop.
_LOOP = re.compile(rb"(?!([-=*#~/_\s])\1{5})(?:(.{3,}?)\2{2,}|(..?)\3{5})")
_SHORTEST_LOOP, _LONGEST_LOOP = 12, 240


class Gap:
    """Texts are UTF-8 here, since a token may hold a part of a character."""

    def __init__(self, typed: str, suffix: str, stops: Sequence[str] = ()) -> None:
        """`typed` is the cursor's line up to the cursor."""
        self._typed = typed.encode()
        rest, _, below = suffix.encode().partition(b"\n")
        self._line_below = below.lstrip().partition(b"\n")[0].strip()
        self._stops = [stop.encode() for stop in stops]
        self.is_auto_indent = self._typed.isspace()
        self.is_at_line_end = not rest.strip()
        adjoining = re.match(r"[ \t]*(\n[ \t]*\S.{0,80}(?:\n.{0,80})?)", suffix)
        self.next_lines = adjoining[1] if adjoining else ""
        """How the text goes on after this line, unless a blank line sets that apart."""
        self.is_before_words = bool(re.search(_WORD, rest))
        """Then only a text that leads up to them can be told from one that breaks the line."""
        opening = re.match(rb"\s*(?:%b+\W?|\S)|" % _WORD, rest)
        assert opening is not None
        self._opening = opening[0]
        self._landmarks = re.compile(rb"(%b)|%b" % (re.escape(self._opening), _BRACKETS))

    def end_of(self, text: bytes) -> int | None:
        """How much of a text fills the gap, if it reaches that far."""
        end = self._limit(text)
        if end is not None and self.is_before_words and not text.startswith(self._opening, end):
            return None
        return end

    def rules_out(self, text: bytes) -> bool:
        """Whether nothing that begins with this text can be inserted."""
        first, *further = (self._typed[-_LONGEST_LOOP:] + text).split(b"\n")
        if further:
            lines = [line for line in map(bytes.strip, [first, *further[:-1]]) if line]
            repeats = self._line_below in lines or len(set(lines)) < len(lines)
            if repeats or not self.is_at_line_end or any(stop in text for stop in self._stops):
                return True
        elif self._limit(text) is not None:
            return True
        return bool(text) and _ends_in_a_loop(further[-1] if further else first)

    def takes(self, text: bytes) -> bool:
        """Whether the text can be inserted as it is."""
        is_text = "\ufffd" not in text.decode(errors="replace")
        if not is_text or (not self.is_at_line_end and self._scan(text)[1]):
            return False
        return bool(text.strip()) and not self.rules_out(text) and not self.repeats_a_line(text)

    def repeats_a_line(self, text: bytes) -> bool:
        """Whether it ends by completing a copy of the line below, or of one of its own."""
        *earlier, last = map(bytes.strip, (self._typed + text).split(b"\n"))
        return bool(last) and last in (self._line_below, *earlier)

    def _limit(self, text: bytes) -> int | None:
        """Where a text's first line ends or meets the text after the cursor, if it does."""
        ends = [text.find(stop) for stop in (b"\n", b"\r", *self._stops)]
        if not self.is_at_line_end:
            ends.append(self._scan(text)[0])
        return min((end for end in ends if end >= 0), default=None)

    def _scan(self, text: bytes) -> tuple[int, bool]:
        """Where the text meets the rest of the line, or -1, and whether it leaves a bracket open.

        Quotes count as brackets. An apostrophe so ends a suggestion early, but in any language.
        """
        awaited: list[bytes] = []
        for found in self._landmarks.finditer(text):
            if found[1] and not awaited:
                return found.start(), False
            for mark in re.findall(_BRACKETS, found[0]):
                if awaited[-1:] == [mark]:
                    awaited.pop()
                elif mark in _CLOSER_OF:
                    awaited.append(_CLOSER_OF[mark])
                elif len(mark) == 1:
                    return found.start(), bool(awaited)
        return -1, bool(awaited)


def _ends_in_a_loop(line: bytes) -> bool:
    found = _LOOP.match(line.strip()[: -_LONGEST_LOOP - 1 : -1])
    return found is not None and (found[3] is not None or found.end() >= _SHORTEST_LOOP)
