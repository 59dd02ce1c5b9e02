"""How far an insertion may go before it doubles what follows the cursor.

Nothing here knows a language. Where that leaves a doubt, a suggestion ends too early.
"""

import re

_WORD = rb"[\w\x80-\xff]"
_CLOSER_OF = {pair[:1]: pair[1:] for pair in (b"()", b"[]", b"{}", b"<>", b'""', b"''", b"``")}
_QUOTES = (b'"', b"'", b"`")
_TRAILING_COMMENT = re.compile(rb"\s(?:#|//|/\*|--)\s.*")
# Braces are left out, since a block may have been opened above all that an editor sends.
_ROUND_OR_SQUARE = re.compile(rb"[][()]")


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
