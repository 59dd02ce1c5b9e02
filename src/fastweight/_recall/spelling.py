"""How recall reads tokens as text: their bytes, and the words and lines that those make.

Token ids here are *marked*: `~t` is token `t` opening a document, which no context reaches past.
csrc/common/recall_text.h is the twin of this file.
"""

import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_INVERSE = np.uint64(pow(int(MULTIPLIER), -1, 2**64))
TEXT_REACH, MOST_BYTES = 64, 31
"""So many tokens are read as text, and so many bytes of each."""
WORD_COLUMNS, ALL_COLUMNS = 2, 6

Marked = npt.NDArray[np.int32]
Hashes = npt.NDArray[np.uint64]
Places = npt.NDArray[np.int64]
Flags = npt.NDArray[np.bool_]
Spelling = npt.NDArray[np.int64]
"""A row for each token. It has the hash of the word that the token ends with, and the factor by
which it scales the hash of the word before it, which is 0 unless it lies wholly inside a word.
Where contexts need them, 32 bytes follow: the token's length, and then its text."""


def unmarked(tokens: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return np.maximum(tokens, ~tokens)


def spelling_of(vocabulary: Iterable[bytes]) -> Spelling:
    rows, texts = [], bytearray()
    for token in vocabulary:
        word, polynomial = re.split(rb"\W", token)[-1], 0
        for byte in word:
            polynomial = (polynomial * int(MULTIPLIER) + byte) % 2**64
        is_inside = bool(token) and word == token
        rows.append((polynomial, is_inside * pow(int(MULTIPLIER), len(word), 2**64)))
        texts += bytes([min(len(token), MOST_BYTES), *token[:MOST_BYTES].ljust(MOST_BYTES)])
    words = np.array(rows, np.uint64).view(np.int64)
    return np.hstack([words, np.frombuffer(texts, np.int64).reshape(-1, 4)])


def mixed(first: Any, second: Any) -> Hashes:
    hashes = (first + second) * MULTIPLIER
    return hashes ^ hashes >> np.uint64(32)


class LastTokens:
    """The text up to each of the last `count` tokens of each row, as far back as `reach`."""

    def __init__(self, tokens: Marked, count: int, reach: int, spelling: Spelling) -> None:
        known = tokens[..., -count - reach :]
        self.tokens = np.full((*tokens.shape[:-1], reach + count), -1, tokens.dtype)
        self.tokens[..., reach + count - known.shape[-1] :] = known
        self.spelling, self._count, self._reach = spelling, count, reach
        self._values = unmarked(self.tokens).astype(np.uint64) + np.uint64(1)
        self._continues = self.tokens >= 0

    def back(self, values: npt.NDArray[Any], steps: int) -> npt.NDArray[Any]:
        """Of one value for each of `tokens`, those that lie `steps` before the positions."""
        return values[..., self._reach - steps : self._reach - steps + self._count]

    def ngram_hashes(self, length: int) -> Hashes:
        hashes: Any = np.uint64(0)
        reaches: Any = True
        for steps in range(length):
            hashes = mixed(hashes, self.back(self._values, steps) * reaches)
            reaches = reaches & self.back(self._continues, steps)
        return hashes

    @functools.cached_property
    def bytes(self) -> "LastBytes":
        """An opener counts as a line break."""
        tokens = self.tokens.ravel()
        spelled = self.spelling[tokens.clip(0), WORD_COLUMNS:].view(np.uint8)
        spelled[tokens < 0, :2] = 1, ord("\n")
        sizes = spelled[:, 0].astype(np.int64)
        ends = sizes.cumsum().reshape(self.tokens.shape)
        starts = ends - sizes.reshape(ends.shape)
        opened = np.maximum.accumulate(starts * (self.tokens < 0), -1)
        floors = np.maximum(self.back(opened, 0), self.back(starts, TEXT_REACH - 1))
        text = spelled[:, 1:][np.arange(MOST_BYTES) < sizes[:, None]]
        return LastBytes(text, floors, self.back(ends, 0))


class LastBytes:
    """Each position sees one text from its `floor` to its `end`. *Places* lie between bytes."""

    def __init__(self, text: npt.NDArray[np.uint8], floors: Places, ends: Places) -> None:
        self.text, self.floors, self.ends = np.append(text, np.uint8(0)), floors, ends
        self.is_upper = (self.text >= ord("A")) & (self.text <= ord("Z"))
        self.folded = self.text | self.is_upper.view(np.uint8) << 5
        self.is_word = self.among(b"abcdefghijklmnopqrstuvwxyz0123456789_") | (self.text > 0x7F)
        self.is_blank = self.among(b" \t\r")
        # Chinese and Japanese put nothing between words, so each such character begins one.
        self.is_joined = self.is_word & np.roll(self.is_word, 1) & (self.text < 0xE0)

    def among(self, wanted: bytes) -> Flags:
        return np.isin(self.folded, list(wanted))

    def last(self, flags: Flags, places: Places, count: int = 1) -> Places:
        """The place before the `count`th flagged byte back from each, or else the floor."""
        flagged = np.append(-1, np.flatnonzero(flags))
        return np.maximum(flagged[(flagged.searchsorted(places) - count).clip(0)], self.floors)

    def back_over(self, flags: Flags, places: Places) -> Places:
        before = self.last(~flags, places)
        return np.minimum(before + ~flags[before], places)

    def on_over(self, flags: Flags, places: Places, stops: Places) -> Places:
        others = np.append(np.flatnonzero(~flags), len(flags))
        return np.minimum(others[others.searchsorted(places)], stops)

    def word_start(self, places: Places) -> Places:
        """Of the last word before each."""
        return self.last(self.is_word & ~self.is_joined, places)

    def line_start(self, places: Places) -> Places:
        return self.back_over(self.text != ord("\n"), places)

    @functools.cached_property
    def line_above(self) -> tuple[Places, Places, Places]:
        """The start, the end of the indentation, and the end of the last one that is not blank."""
        stop = self.back_over(self.is_blank | self.among(b"\n"), self.line_start(self.ends))
        start = self.line_start(stop)
        return start, self.on_over(self.is_blank, start, stop), stop

    @functools.cached_property
    def in_word(self) -> Flags:
        return self.is_word[self.ends - 1] & (self.ends > self.floors)

    @functools.cached_property
    def begins_line(self) -> Flags:
        return self.back_over(self.is_blank, self.ends) == self.line_start(self.ends)

    @functools.cached_property
    def bracket(self) -> Places:
        """The place after the innermost one that is open, or else the floor."""
        opens, size = self.among(b"([{"), len(self.text)
        depths = np.append(0, (opens.astype(np.int64) - self.among(b")]}")).cumsum())
        after = np.flatnonzero(opens) + 1
        known = np.sort(np.append(depths[after] * size + after, -size * size))
        wanted = depths[self.ends] * size
        found = known[known.searchsorted(wanted + self.ends, side="right") - 1]
        return np.maximum(found - wanted, self.floors)

    @functools.cached_property
    def open_bracket(self) -> npt.NDArray[np.uint8]:
        """Its byte, or 0."""
        return self.text[self.bracket - 1] * (self.bracket > self.floors)

    def count(self, flags: Flags, starts: Places, stops: Places) -> Places:
        before = np.append(0, flags.cumsum())
        return before[stops] - before[starts]

    def hashes(self, text: npt.NDArray[np.integer], starts: Places, stops: Places) -> Hashes:
        """Of the bytes that are not 0. What reaches the floor is cut short, and its hash is 0."""
        numbers = np.append(0, (text > 0).cumsum())
        powers, inverses = (np.full(len(numbers), x).cumprod() for x in (MULTIPLIER, _INVERSE))
        sums = np.append(np.uint64(0), (text * inverses[numbers[1:]]).cumsum())
        return (sums[stops] - sums[starts]) * powers[numbers[stops]] * (starts > self.floors)

    def word_hashes(self, places: Places) -> Hashes:
        """Of the last word before each, in any case."""
        stops = self.back_over(~self.is_word, places)
        return self.hashes(self.folded, self.word_start(places), stops)

    @functools.cached_property
    def first_word_above(self) -> Hashes:
        """Or the first sign."""
        _, start, stop = self.line_above
        return self.hashes(self.text, start, self.on_over(self.is_joined, start + 1, stop))

    def shape_hashes(self, starts: Places, stops: Places) -> Hashes:
        """Each word counts as one letter."""
        shape = np.where(self.is_word, np.uint8(ord("a")), self.text) * ~self.is_joined
        return self.hashes(shape, starts, stops)
