"""The kinds of *context*: ways in which the ends of two texts can be alike.

Token ids here are *marked*: `~t` is token `t` opening a document, which no context reaches past.
Stored models and indexes depend on each hash, so a changed context needs a new name.
Each kind has a twin in csrc/common/recall_contexts.h.
"""

import abc
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from fastweight._errors import InputError

MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Marked = npt.NDArray[np.int32]
Hashes = npt.NDArray[np.uint64]
Spelling = npt.NDArray[np.int64]
"""[vocab, 2]: the hash of the word that a token ends with, and the factor by which it scales the
hash of the word before it. That is 0 unless the token lies wholly inside a word."""


def unmarked(tokens: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return np.maximum(tokens, ~tokens)


def spelling_of(vocabulary: Iterable[bytes]) -> Spelling:
    rows = []
    for token in vocabulary:
        word, polynomial = re.split(rb"\W", token)[-1], 0
        for byte in word:
            polynomial = (polynomial * int(MULTIPLIER) + byte) % 2**64
        is_inside = bool(token) and word == token
        rows.append((polynomial, is_inside * pow(int(MULTIPLIER), len(word), 2**64)))
    return np.array(rows, np.uint64).view(np.int64)


class LastTokens:
    """The text up to each of the last `count` tokens of each row, as far back as `reach`."""

    def __init__(self, tokens: Marked, count: int, reach: int, spelling: Spelling) -> None:
        known = tokens[..., -count - reach :]
        self.tokens = np.full((*tokens.shape[:-1], reach + count), -1, tokens.dtype)
        self.tokens[..., reach + count - known.shape[-1] :] = known
        self.spelling, self._count, self._reach = spelling, count, reach
        self._values = unmarked(self.tokens).astype(np.uint64) + np.uint64(1)
        self._continues = self.tokens >= 0
        self._ngram = self._no_ngram = 0, np.uint64(0), np.True_

    def back(self, values: npt.NDArray[Any], steps: int) -> npt.NDArray[Any]:
        """Of one value for each of `tokens`, those that lie `steps` before the positions."""
        return values[..., self._reach - steps : self._reach - steps + self._count]

    def ngram_hashes(self, length: int) -> Hashes:
        """It goes on from the last call, if that was for a shorter n-gram."""
        hashes: Any
        done, hashes, reaches = self._ngram if self._ngram[0] <= length else self._no_ngram
        for steps in range(done, length):
            hashes = (hashes + self.back(self._values, steps) * reaches) * MULTIPLIER
            hashes ^= hashes >> np.uint64(32)
            reaches = reaches & self.back(self._continues, steps)
        self._ngram = length, hashes, reaches
        return hashes


@dataclasses.dataclass(frozen=True)
class Context(abc.ABC):
    kind: ClassVar[str]
    length: int
    """How many of the last tokens it can depend on."""

    @abc.abstractmethod
    def value(self, last: list[int], vocabulary: Sequence[bytes]) -> object:
        """Its definition: what is equal wherever it matches, given those tokens of one document."""

    @abc.abstractmethod
    def hashes(self, text: LastTokens) -> Hashes:
        """A hash of that value for each position."""

    def implies(self, other: "Context") -> bool:
        """Whether `other` matches wherever this does, which spares searches."""
        return False

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **vars(self)}


class Ngram(Context):
    kind = "ngram"

    def value(self, last: list[int], vocabulary: Sequence[bytes]) -> object:
        return [max(token, ~token) for token in last]

    def hashes(self, text: LastTokens) -> Hashes:
        return text.ngram_hashes(self.length)

    def implies(self, other: Context) -> bool:
        return isinstance(other, Ngram) and other.length < self.length


class Word(Context):
    """The word so far, or the last token if the text ends with no word.

    It goes by bytes, so a name is found again even if what stands before it has changed its tokens.
    """

    kind = "word"

    def value(self, last: list[int], vocabulary: Sequence[bytes]) -> object:
        spelled = b"".join((token >= 0 and vocabulary[token]) or b" " for token in last)
        return re.split(rb"\W", spelled)[-1] or max(last[-1], ~last[-1])

    def hashes(self, text: LastTokens) -> Hashes:
        spelled = text.spelling.view(np.uint64)[unmarked(text.tokens)]
        endings, scales = np.moveaxis(spelled * (text.tokens >= 0)[..., None], -1, 0)
        words = text.back(endings, self.length - 1)
        for steps in reversed(range(self.length - 1)):
            words = words * text.back(scales, steps) + text.back(endings, steps)
        return np.where(words != 0, words, text.ngram_hashes(1))


KINDS: dict[str, type[Context]] = {each.kind: each for each in (Ngram, Word)}


def read_context(content: Mapping[str, Any]) -> Context:
    fields = dict(content)
    if (kind := fields.pop("kind")) not in KINDS:
        raise InputError(f"This release does not know the model's context {kind!r}. Upgrade it.")
    return KINDS[kind](**fields)
