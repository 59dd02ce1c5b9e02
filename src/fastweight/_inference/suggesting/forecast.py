"""The model's probabilities for the text at a cursor, whichever tokens spell it."""

import collections
import re
from collections.abc import Mapping

_NOT_IN_A_WORD = re.compile(rb"[^\w\x80-\xff]")


class Forecast:
    """Each is a sum over the branches that a search has seen, so it errs on the low side."""

    def __init__(self) -> None:
        self.begins = collections.defaultdict[bytes, float](float)
        """That the text begins with these bytes."""
        self.ends_word = collections.defaultdict[bytes, float](float)
        """That it does, and no letter or digit follows."""
        self.fills = collections.defaultdict[bytes, float](float)
        """That they are all that is missing from the line."""
        self.total = 1.0
        """By which all of them are to be divided."""

    def note(self, text: bytes, known: int, probability: float, end: int | None) -> None:
        """A branch has grown from the first `known` bytes of `text`, and its line may `end`."""
        for size in range(known + 1, len(text) + 1):
            self.begins[text[:size]] += probability
        for found in _NOT_IN_A_WORD.finditer(text, known):
            self.ends_word[text[: found.start()]] += probability
        if end is not None:
            self.fills[text[:end]] += probability

    def add_line(self, line: bytes, probability: float, end: int | None) -> None:
        """From another source than the model, which still says what would follow the line."""
        if before := self.begins.get(line, 0):
            self._scale_what_follows(line, 1 + probability / before)
        self.note(line, 0, probability, end)
        self.total += probability

    def revise(self, fills: Mapping[bytes, float]) -> None:
        """Give some whole lines new probabilities, and their beginnings with them."""
        for line, probability in fills.items():
            before = self.fills[line]
            self.note(line + b"\n", 0, probability - before, len(line))
            if probability < before:
                self._scale_what_follows(line + b"\n", probability / before)

    def _scale_what_follows(self, line: bytes, factor: float) -> None:
        for text in self.begins:
            if text.startswith(line) and text != line:
                self.begins[text] *= factor
