"""The surprise of a log's lines: each is judged alone, and by its words.

Read as one document, an incident would surprise only once, since its next lines are recalled.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from fastweight._inference.scoring.evaluation import NO_TEXT, Evaluation, NoTextError
from fastweight._inference.scoring.lines import KEPT_BYTES, FileScore, ShadedLine, WrittenLines
from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.scoring.spans import BATCH_CHARS, cached_spans, find_own_copy
from fastweight._inference.scoring.token_rows import Losses
from fastweight._progress import Progress
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._recall.spelling import spelling_of
from fastweight._text.documents import Document
from fastweight._tokens.segments import by_line
from fastweight._tokens.spool import content_key
from fastweight._tokens.token_cache import TokenCache
from fastweight._tokens.tokenizer import Tokenizer

# Past this many tokens, little of a corpus is held out, and a copy of its index would be large.
_LARGEST_COPIED_INDEX = 1 << 21
# Dots and hyphens hold an address, a date or a UUID together. Other punctuation parts words.
_WORD = re.compile(rb"[\w.-]+")
_DIGIT = re.compile(rb"\d")
_HARDWARE_ADDRESS = re.compile(rb"\b[0-9a-f]{2}(?::[0-9a-f]{2}){3,}\b", re.IGNORECASE)
_NAMES_IN_DATES = (
    "Monday Tuesday Wednesday Thursday Friday Saturday Sunday January February March April May "
    "June July August September October November December"
)
_DAY_OR_MONTH = re.compile(
    rb"\b(?:(?:%s)(?:,? +|/)){1,2}(?=\d)"
    % "|".join(f"{name}|{name[:3]}" for name in _NAMES_IN_DATES.split()).encode()
)


class _Part(NamedTuple):
    """A line without its break, or a piece of a very long one."""

    text: str
    opens: bool
    closes: bool


def variable_bytes(line: bytes) -> npt.NDArray[np.bool_]:
    """Which bytes are of timestamps, ids and counters: words with a digit, and names in dates."""
    is_variable = np.zeros(len(line), bool)
    numbered = (word for word in _WORD.finditer(line) if _DIGIT.search(word[0]))
    for found in (*numbered, *_DAY_OR_MONTH.finditer(line), *_HARDWARE_ADDRESS.finditer(line)):
        is_variable[found.start() : found.end()] = True
    is_joint = np.isin(np.frombuffer(line, np.uint8)[1:-1], list(b":/"))
    is_variable[1:-1] |= is_joint & is_variable[:-2] & is_variable[2:]
    return is_variable


def with_held_out_lines(corpus: CorpusIndex, cache: TokenCache) -> CorpusIndex:
    """The lines held out for validation are normal too. A log comes in bursts, so they may be the
    only ones of their kind."""
    start, tokenizer = cache.tokenizer.start_token, cache.tokenizer
    if not cache.is_val_held_out or corpus.ngrams.stop > _LARGEST_COPIED_INDEX:
        return corpus
    assert start is not None
    spans = cached_spans(cache.val, start, len(cache.val))
    added = {content_key([tokenizer.decode(span.ids)]): span.ids for span in spans}
    return corpus.changed(spelling_of(tokenizer.vocabulary), start, added)


def score_logs(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    scorer: Scorer,
    progress: Progress,
    live: bool = False,
    all_normal: CorpusIndex | None = None,
) -> Iterator[ShadedLine | FileScore]:
    """Each line, at once if `live`, and each document's total after its last line.

    `all_normal` replaces the scorer's corpus for the documents that it has no part of.
    """
    lines = 0
    with progress.task("Scoring", None) as update:
        for document in documents:
            own, own_copy = scorer.fork(), (0, 0)
            if all_normal is not None and find_own_copy(document, all_normal) == (0, 0):
                own.corpus = all_normal
            else:
                own_copy = find_own_copy(document, scorer.corpus)
            log = _Log(document.name, own_copy, tokenizer, own)
            for batch in _batches(_parts(document), 1 if live else BATCH_CHARS):
                yield from log.score(batch)
                lines += sum(part.closes for part in batch)
                update(lines, f"{lines:,} lines")
            yield FileScore(document.name, log.total())
    if not lines:
        raise NoTextError(NO_TEXT)


def _parts(document: Document) -> Iterator[_Part]:
    opens = True
    for text in by_line(document.pieces()):
        closes = text.endswith("\n")
        yield _Part(text.removesuffix("\n"), opens, closes)
        opens = closes
    if not opens:
        yield _Part("", opens=False, closes=True)


def _batches(parts: Iterable[_Part], characters: int) -> Iterator[list[_Part]]:
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        if (size := size + len(part.text) + 1) >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Log:
    def __init__(
        self, path: str, own_copy: tuple[int, int], tokenizer: Tokenizer, scorer: Scorer
    ) -> None:
        self._path, self._tokenizer, self._scorer = path, tokenizer, scorer
        self._own_copy = own_copy
        self._break = tokenizer.encode("\n")[-1:]
        self._number = self._tokens = self._bytes = 0
        self._nats = 0.0
        self._line_began_at = (0, 0.0)
        self._written, self._spelled = WrittenLines(), 0
        self._text, self._byte_nats = b"", np.empty(0, np.float32)

    def total(self) -> Evaluation:
        return Evaluation(documents=1, tokens=self._tokens, bytes=self._bytes, nats=self._nats)

    def score(self, parts: list[_Part]) -> Iterator[ShadedLine]:
        # The break before a line opens it, since that is how the line's first tokens were learned.
        texts = ["\n" * part.opens + part.text for part in parts]
        encoded = self._tokenizer.encode_segments(texts)
        row: list[int] = []
        for part, ids in zip(parts, encoded, strict=True):
            row += [~ids[0], *ids[1:]] if part.opens else ids
            row += self._break * part.closes
        costs, start = self._scorer.read(np.array(row, np.int64), self._own_copy), 0
        for part, ids in zip(parts, encoded, strict=True):
            self._add(ids, costs.losses[start : start + len(ids)], part.opens)
            if self._tokenizer.round_trips:
                self._written.add(part.text + "\n" * part.closes)
            start += len(ids) + part.closes
            if part.closes:
                yield self._close_line(float(costs.break_losses[start - 1]))

    def _add(self, ids: list[int], losses: Losses, opens: bool) -> None:
        data = b"".join(map(self._tokenizer.token_bytes, ids))
        sizes = self._tokenizer.byte_lengths[ids]
        variables_before = np.append(0, variable_bytes(data).cumsum())
        ends = sizes.cumsum()
        counts = variables_before[ends] == variables_before[ends - sizes]
        counts[: int(opens)] = False
        self._spelled += len(data) - opens
        self._tokens += int(counts.sum())
        self._bytes += int(sizes[counts].sum())
        self._nats += float(losses[counts].sum(dtype=np.float64))
        byte_nats = np.repeat(losses * counts / np.maximum(sizes, 1), sizes)[int(opens) :]
        self._text = (self._text + data[int(opens) :])[:KEPT_BYTES]
        self._byte_nats = np.concatenate([self._byte_nats, byte_nats])[:KEPT_BYTES]

    def _close_line(self, break_loss: float) -> ShadedLine:
        self._number += 1
        self._tokens += 1
        self._bytes += 1
        self._nats += break_loss
        bytes_before, nats_before = self._line_began_at
        line = ShadedLine(
            path=self._path,
            number=self._number,
            text=self._text.decode(errors="ignore"),
            bytes=self._bytes - bytes_before,
            bits=(self._nats - nats_before) / math.log(2),
            byte_bits=(self._byte_nats / math.log(2)).astype(np.float32),
        )
        self._line_began_at = self._bytes, self._nats
        self._text, self._byte_nats = b"", np.empty(0, np.float32)
        line, self._spelled = self._written.restore(line, self._spelled), 0
        return line
