"""Judges the lines of logs as they come."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastweight._inference.scoring.evaluation import NO_TEXT, Evaluation, NoTextError
from fastweight._inference.scoring.lines import KEPT_BYTES, FileScore, ShadedLine
from fastweight._inference.scoring.scorer import Scorer
from fastweight._logs.events import Role
from fastweight._logs.fields import split_fields
from fastweight._logs.log_lines import LONGEST_LINE, Contents, batches
from fastweight._logs.new_kinds import NewKind, NewKinds
from fastweight._logs.normal import Normal, Verdict
from fastweight._logs.normal_lines import NormalLines
from fastweight._logs.surprise import Piece, Surprise, as_read, surprises
from fastweight._progress import Progress, log
from fastweight._text.credentials import blank
from fastweight._text.documents import Document
from fastweight._tokens.tokenizer import Tokenizer

_NO_BITS = np.empty(0, np.float32)


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class LogLine(ShadedLine):
    """Its `bits` are 0 unless it is new, and then they and its `bytes` cover what is new."""

    kind: str
    is_folded: bool = False
    """Whether it is only a part of an earlier line's event, whose kind it then has."""
    count: int = 0
    """How many alarms its kind has raised, with this one. 0 if it raises none."""
    is_variant: bool
    """Whether it has other words than its kind's first line, which were taken for names."""
    word_bits: dict[str, float]
    """In place of `byte_bits`, which would cost time for each line that is never coloured."""

    def runs(self) -> Iterator[tuple[str, float]]:
        rest = self.text
        for word, bits in self.word_bits.items():
            if word in rest:
                before, _, rest = rest.partition(word)
                yield from ((before, 0.0), (word, bits))
        yield rest, 0.0


class _Judged(NamedTuple):
    text: str
    role: Role
    kind: str
    new: NewKind | None = None
    is_variant: bool = False


class Watcher:
    def __init__(
        self, normal: NormalLines, tokenizer: Tokenizer, scorer: Scorer, threshold: float
    ) -> None:
        self._normal, self._tokenizer, self._scorer = normal, tokenizer, scorer
        self._threshold = threshold
        self._new_kinds = NewKinds()
        self._has_cut_a_line = False
        # The model's first pass is slow, and no alarm should wait for it.
        list(surprises([[Piece("a line " * 20, counts=True)]], tokenizer, scorer))

    def watch(
        self, documents: Iterable[Document], progress: Progress
    ) -> Iterator[LogLine | FileScore]:
        """Each line, and each document's total after its last line."""
        lines = 0
        with progress.task("Scoring", None) as update:
            for document in documents:
                contents = Contents(self._normal.only_messages)
                alarms = _Alarms(document.name, self._threshold)
                for batch in batches(document.pieces()):
                    yield from map(alarms.add, self._judge(batch, contents))
                    lines += len(batch)
                    update(lines, f"{lines:,} lines")
                yield FileScore(document.name, alarms.total())
        if not lines:
            raise NoTextError(NO_TEXT)

    def _judge(self, batch: list[str], contents: Contents) -> list[_Judged]:
        normal, judged = self._normal.current(), []
        unscored: dict[NewKind, list[Piece]] = {}
        for line in batch:
            if len(line) > LONGEST_LINE and not self._has_cut_a_line:
                self._has_cut_a_line = True
                log.warning(f"Only the first {LONGEST_LINE:,} characters of a line are judged.")
            role, text = contents.of(line)
            if role is Role.FRAME:
                judged.append(_Judged(line, role, ""))
                continue
            text, verdict, judge = self._verdict(text, normal)
            if not verdict.news:
                judged.append(_Judged(line, role, verdict.kind))
                continue
            new = self._new_kinds.find(verdict.news, judge.vocabulary)
            if new.surprise is None and new not in unscored:
                unscored[new] = list(as_read(text, verdict, judge))
            judged.append(_Judged(line, role, new.name, new, verdict.news != new.news))
        if unscored:
            scored = surprises(list(unscored.values()), self._tokenizer, self._scorer)
            for new, surprise in zip(unscored, scored, strict=True):
                new.surprise = surprise
        return judged

    def _verdict(self, text: str, normal: Normal) -> tuple[str, Verdict, Normal]:
        verdict = normal.judge(fields := split_fields(text))
        if verdict.news and (blanked := blank(text)) != text:  # Training read it so.
            text, verdict = blanked, normal.judge(fields := split_fields(blanked))
        # Beside a silenced line, only another's name would be new, and each name a kind.
        trained = self._normal.as_trained
        has_both = verdict.news and normal is not trained and not trained.is_empty
        if has_both and (whole := trained.judge(fields)).news:
            return text, whole, trained
        return text, verdict, normal


class _Alarms:
    """An event raises one alarm, and a second only if the first was no news."""

    def __init__(self, path: str, threshold: float) -> None:
        self._path, self._threshold = path, threshold
        self._number = self._tokens = self._bytes = 0
        self._bits = 0.0
        self._event: LogLine | None = None

    def total(self) -> Evaluation:
        nats = self._bits * math.log(2)
        return Evaluation(documents=1, tokens=self._tokens, bytes=self._bytes, nats=nats)

    def add(self, judged: _Judged) -> LogLine:
        self._number += 1
        written = judged.text.encode()
        text = (
            judged.text
            if len(written) <= KEPT_BYTES
            else written[:KEPT_BYTES].decode(errors="ignore")
        )
        new, event = judged.new, self._event
        is_folded = self._is_folded(judged)
        surprise, count = Surprise(0.0, len(written) + 1, 0, {}), 0
        if new and new.surprise and not is_folded:
            surprise = new.surprise
            if surprise.bits / surprise.bytes > self._threshold:
                count = new.count = new.count + 1
        if new and (count or is_folded):
            new.is_told = True
        line = LogLine(
            path=self._path,
            number=self._number,
            text=text,
            bytes=surprise.bytes,
            bits=surprise.bits,
            byte_bits=_NO_BITS,
            word_bits=surprise.word_bits,
            kind=event.kind if event and is_folded else judged.kind,
            is_folded=is_folded,
            count=count,
            is_variant=judged.is_variant,
        )
        self._event = event if is_folded else line
        self._tokens += surprise.tokens
        self._bytes += surprise.bytes
        self._bits += surprise.bits
        return line

    def _is_folded(self, judged: _Judged) -> bool:
        if judged.role is not Role.CONTINUES or self._event is None:
            return judged.role is Role.FRAME
        alarms = self._event.count
        return judged.new is None or alarms == 1 or (alarms > 1 and judged.new.is_told)
