"""The kinds of *context*: ways in which the ends of two texts can be alike.

Stored models and indexes depend on each hash, so a changed context needs a new name.
Each kind has a twin in csrc/common/recall_contexts.h, and a definition in the tests.
"""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fastweight._errors import InputError
from fastweight._recall.spelling import TEXT_REACH, Hashes, LastBytes, LastTokens, mixed, unmarked


@dataclasses.dataclass(frozen=True)
class Context(abc.ABC):
    kind: ClassVar[str]
    length: int
    """How many of the last tokens it can depend on."""

    @abc.abstractmethod
    def hashes(self, text: LastTokens) -> Hashes:
        """For each position. They are equal wherever it matches."""

    def implies(self, other: "Context") -> bool:
        """Whether `other` matches wherever this does, which spares searches."""
        return False

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **vars(self)}


class Ngram(Context):
    kind = "ngram"

    def hashes(self, text: LastTokens) -> Hashes:
        return text.ngram_hashes(self.length)

    def implies(self, other: Context) -> bool:
        return isinstance(other, Ngram) and other.length < self.length


class Word(Context):
    """The word so far, or the last token if the text ends with no word.

    It goes by bytes, so a name is found again even if what stands before it has changed its tokens.
    """

    kind = "word"

    def hashes(self, text: LastTokens) -> Hashes:
        spelled = text.spelling.view(np.uint64)[unmarked(text.tokens), :2]
        endings, scales = np.moveaxis(spelled * (text.tokens >= 0)[..., None], -1, 0)
        words = text.back(endings, self.length - 1)
        for steps in reversed(range(self.length - 1)):
            words = words * text.back(scales, steps) + text.back(endings, steps)
        return np.where(words != 0, words, text.ngram_hashes(1))


@dataclasses.dataclass(frozen=True)
class ByPlace(Context):
    """Three contexts for the price of one row in the index, since each place needs only its own."""

    length: int = TEXT_REACH

    @abc.abstractmethod
    def each(self, text: LastBytes, last_token: Hashes) -> tuple[Hashes, Hashes, Hashes]:
        """For the end of a word or its middle, the start of a line, and any other place."""

    def hashes(self, text: LastTokens) -> Hashes:
        place = np.where(text.bytes.in_word, 0, 2 - text.bytes.begins_line)
        chosen = np.choose(place, self.each(text.bytes, text.ngram_hashes(1)))
        return mixed(chosen, place.astype(np.uint64))


class Words(ByPlace):
    """The last two words; the first word and the shape of the line above; the last word."""

    kind = "words"

    def each(self, text: LastBytes, last_token: Hashes) -> tuple[Hashes, Hashes, Hashes]:
        word, before = text.word_hashes(text.ends), text.word_hashes(text.word_start(text.ends))
        start, _, stop = text.line_above
        above = _paired(text.first_word_above, text.shape_hashes(start, stop))
        return _paired(word, before), above, word


class Names(ByPlace):
    """The last part of a name; the first word and the last of the line above; the last token, the
    open bracket and the word before that."""

    kind = "names"

    def each(self, text: LastBytes, last_token: Hashes) -> tuple[Hashes, Hashes, Hashes]:
        is_cut = np.roll(text.among(b"_"), 1) | text.is_upper & ~np.roll(text.is_upper, 1)
        part = text.hashes(text.folded, text.last(is_cut | ~text.is_joined, text.ends), text.ends)
        above = _paired(text.first_word_above, text.word_hashes(text.ends))
        call = _paired(last_token + text.open_bracket, text.word_hashes(text.bracket))
        return part, above, call


class Shape(ByPlace):
    """The word so far; the last nine words and signs; the last six.

    In those two all words count alike, so they go on matching after a name has differed.
    """

    kind = "shape"

    def each(self, text: LastBytes, last_token: Hashes) -> tuple[Hashes, Hashes, Hashes]:
        begins = ~text.is_joined & ~text.is_blank
        nine, six = (text.shape_hashes(text.last(begins, text.ends, x), text.ends) for x in (9, 6))
        return text.hashes(text.text, text.word_start(text.ends), text.ends), nine, six


def _paired(first: Hashes, second: Hashes) -> Hashes:
    return mixed(mixed(first, 1), second)


KINDS: dict[str, type[Context]] = {x.kind: x for x in (Ngram, Word, Words, Names, Shape)}


def read_context(content: Mapping[str, Any]) -> Context:
    fields = dict(content)
    if (kind := fields.pop("kind")) not in KINDS:
        raise InputError(f"This release does not know the model's context {kind!r}. Upgrade it.")
    return KINDS[kind](**fields)
