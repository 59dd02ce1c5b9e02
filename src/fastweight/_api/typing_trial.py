"""Replays the typing of finished files, and counts what suggestions would have done for it.

The line lookup gives those that need no model: the rest of a line that began alike before.
"""

import bisect
import collections
import contextlib
import dataclasses
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastweight._api.model import Model
from fastweight._api.sources import Sources
from fastweight._config import check_confidence
from fastweight._errors import InputError
from fastweight._inference.scoring.spans import find_own_copy
from fastweight._inference.suggesting.suggester import Suggester
from fastweight._progress import log
from fastweight._text.credentials import blank
from fastweight._text.documents import Document
from fastweight._text.wording import counted
from fastweight._tokens.token_cache import TokenCache

CURSORS = 2000
CHARACTERS_OF_A_FILE = 24_000
_MOST_LOOKED_UP = 1 << 24
"""Tokens of the corpus, for the line lookup."""
_LINES_BELOW, _SHORTEST_LINE, _MOST_IN_A_LINE = 64, 4, 3


class Cursor(NamedTuple):
    document: int
    prefix: str
    hidden: str
    """The rest of the line."""
    suffix: str


def draw_cursors(texts: Sequence[str], count: int = CURSORS) -> list[Cursor]:
    """Every third stands just after the indentation. The same texts give the same cursors."""
    documents, rng = [text.split("\n") for text in texts], random.Random(0)
    rows = [
        (document, row)
        for document, lines in enumerate(documents)
        for row, end in enumerate(itertools.accumulate(len(line) + 1 for line in lines))
        if end <= CHARACTERS_OF_A_FILE and len("".join(lines[row].split())) >= _SHORTEST_LINE
    ]
    rng.shuffle(rows)
    cursors = []
    for number, (document, row) in enumerate((rows * _MOST_IN_A_LINE)[:count]):
        lines = documents[document]
        line = lines[row].rstrip()
        indent = len(line) - len(line.lstrip())
        column = rng.randrange(indent + 1, len(line)) if number % 3 else indent
        prefix = "\n".join([*lines[:row], line[:column]])
        suffix = "\n".join(["", *lines[row + 1 :][:_LINES_BELOW]])
        cursors.append(Cursor(document, prefix, line[column:], suffix))
    return sorted(cursors, key=lambda cursor: (cursor.document, len(cursor.prefix)))


@dataclasses.dataclass(frozen=True)
class TypingFigures:
    shown: float
    """The share of cursors that get a suggestion."""
    right: float
    """The share of those that are a beginning of the rest of the line, or all of it."""
    saved: float
    """The characters of the right ones, as a share of all that were hidden."""
    exact: float
    """The share of cursors whose suggestion is all the rest of the line."""


def judge(cursors: Sequence[Cursor], suggestions: Sequence[str]) -> TypingFigures:
    """Only the first line of a suggestion counts."""
    lines = (text.partition("\n")[0].rstrip() for text in suggestions)
    shown = [(line, cursor.hidden) for line, cursor in zip(lines, cursors, strict=True) if line]
    right = [line for line, hidden in shown if hidden.startswith(line)]
    return TypingFigures(
        shown=len(shown) / len(cursors),
        right=len(right) / max(1, len(shown)),
        saved=sum(map(len, right)) / sum(len(cursor.hidden) for cursor in cursors),
        exact=sum(line == hidden for line, hidden in shown) / len(cursors),
    )


def _lines(text: str) -> list[str]:
    """Without their indentation, and without the blank ones."""
    return [line for line in map(str.strip, text.split("\n")) if line]


class LineLookup:
    def __init__(self, corpus: Iterable[str]) -> None:
        self._documents = list(corpus)
        self._counts = collections.Counter[str]()
        self._followers = collections.defaultdict[str, collections.Counter[str]](
            collections.Counter
        )
        for lines in map(_lines, self._documents):
            self._count(lines, 1)
        self._sorted = sorted(self._counts)

    @contextlib.contextmanager
    def without(self, beginning: str) -> Iterator[None]:
        """Hide the documents that begin with this text, with or without its secrets."""
        forms = (beginning, blank(beginning))
        copies = [_lines(text) for text in self._documents if text.startswith(forms)]
        for lines in copies:
            self._count(lines, -1)
        yield
        for lines in copies:
            self._count(lines, 1)

    def _count(self, lines: list[str], change: int) -> None:
        for line in lines:
            self._counts[line] += change
        for line, follower in itertools.pairwise(lines):
            self._followers[line][follower] += change

    def suggest(self, prefix: str) -> str:
        text, _, typed = prefix.rpartition("\n")
        typed = typed.lstrip()
        lines = self._candidates(_lines(text), typed)
        return next((x[len(typed) :] for x in lines if x.startswith(typed) and x != typed), "")

    def _candidates(self, above: list[str], typed: str) -> Iterator[str]:
        """What followed the previous line, here and then in the corpus; and then any line."""
        if above:
            yield from (b for a, b in reversed(list(itertools.pairwise(above))) if a == above[-1])
            yield from (line for line, count in self._followers[above[-1]].most_common() if count)
        if typed:
            yield from reversed(above)
            first = bisect.bisect_left(self._sorted, typed)
            stop = bisect.bisect_right(self._sorted, typed, key=lambda line: line[: len(typed)])
            present = (line for line in self._sorted[first:stop] if self._counts[line])
            yield from sorted(present, key=lambda line: -self._counts[line])


@dataclasses.dataclass(frozen=True)
class TypingTrial:
    documents: int
    cursors: int
    model: TypingFigures
    line_lookup: TypingFigures


def try_typing(
    model: Model, sources: Sources, count: int | None, min_confidence: float | None
) -> TypingTrial:
    """Neither of the two may look at a file's own copy in the corpus."""
    check_confidence(min_confidence)
    if count is not None and count < 1:
        raise InputError(f"--cursors must be 1 or more, not {count}.")
    texts, own_copies = [], []
    for document in sources.documents(model._network.conventions):
        own_copies.append(find_own_copy(document, model._stored.corpus))
        texts.append(_beginning(document))
    if not (cursors := draw_cursors(texts, count or CURSORS)):
        raise InputError("There is no line of four characters or more to type. Give other files.")
    if trained := sum(span != (0, 0) for span in own_copies):
        log.warning(
            f"The model was trained on {counted(trained, 'document')} of these, so the figures "
            "will flatter it. For fair ones, give files that it has not seen."
        )
    lookup, ours, theirs = LineLookup(_training_texts(model)), list[str](), list[str]()
    with model._progress.task("Typing", len(cursors)) as update:
        for number, own in itertools.groupby(cursors, lambda cursor: cursor.document):
            start = model._starting_point(None, False)
            start._scorer.own_copy = own_copies[number]
            suggester = Suggester(start, model._healer)
            with lookup.without(texts[number]):
                for cursor in own:
                    suggestion = suggester.suggest(cursor.prefix, cursor.suffix, min_confidence)
                    ours.append(suggestion.text)
                    theirs.append(lookup.suggest(cursor.prefix))
                    update(len(ours), counted(len(ours), "cursor"))
    documents = len({cursor.document for cursor in cursors})
    return TypingTrial(documents, len(cursors), judge(cursors, ours), judge(cursors, theirs))


def _beginning(document: Document) -> str:
    """Enough for the cursors and the lines below them."""
    text = ""
    for piece in document.pieces():
        if len(text := text + piece) >= 2 * CHARACTERS_OF_A_FILE:
            break
    return text[: 2 * CHARACTERS_OF_A_FILE].replace("\r\n", "\n")


def _training_texts(model: Model) -> list[str]:
    """All of the run's, or else those that the model recalls."""
    tokenizer, corpus = model._tokenizer, model._stored.corpus
    if model._run is not None and model._run.data.is_dir():
        cache = TokenCache.open(model._run.data)
        tokenizer = cache.tokenizer
        ids = np.concatenate([each.read(0, _MOST_LOOKED_UP) for each in (cache.train, cache.val)])
    elif corpus is not None:
        ids = corpus.ngrams.successors[:_MOST_LOOKED_UP]
    else:
        log.info("This model has no corpus, so the line lookup sees only the file that is typed.")
        return []
    documents = np.split(ids, np.flatnonzero(ids == tokenizer.start_token))
    return [tokenizer.decode(each.tolist()) for each in documents]
