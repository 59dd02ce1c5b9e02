"""From the losses of tokens to the surprise of lines, and their ranking."""

import dataclasses
import heapq
import itertools
import math
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastweight._errors import InputError
from fastweight._inference.scoring.evaluation import Evaluation, add_span
from fastweight._inference.scoring.spans import Scored
from fastweight._inference.scoring.token_rows import Losses
from fastweight._progress import log
from fastweight._tokens.tokenizer import Tokenizer

KEPT_BYTES = 4096
"""How much of a line's text is kept. All of it is scored."""
SHORTEST_RANKED = 8
"""The bits per byte of fewer characters than this are mostly noise."""
CALIBRATION_TOKENS = 1 << 17


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Line:
    """A line, and how surprising it was after what came before it."""

    path: str
    number: int
    """Counted from 1."""
    text: str
    """Without the line break, and cut after 4,096 bytes."""
    bytes: int
    """How many were scored, including the line break."""
    bits: float

    @property
    def bits_per_byte(self) -> float:
        return self.bits / max(self.bytes, 1)


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class ShadedLine(Line):
    """A line with the bits of each byte of its text, to colour it by."""

    byte_bits: Losses

    def runs(self) -> Iterator[tuple[str, float]]:
        """The text in parts of whole characters, about a token each, with their bits per byte."""
        text, bits = self.text, self.byte_bits
        if not text.isascii():
            sizes = np.array([len(character.encode()) for character in text])
            padded = np.pad(bits, (0, sizes.sum()))[: sizes.sum()]
            bits = np.add.reduceat(padded, sizes.cumsum() - sizes) / sizes
        cuts = [0, *(np.flatnonzero(np.diff(bits[: len(text)])) + 1), len(text)]
        return ((text[a:b], float(bits[a])) for a, b in itertools.pairwise(cuts) if a < b)

    def plain(self) -> Line:
        return Line(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Line)})


class WrittenLines:
    """A document's own lines, for a tokenizer that drops or changes some characters."""

    def __init__(self) -> None:
        self._number = 1
        self._lines: dict[int, tuple[bytes, int]] = {}
        """By number: the start of the text, and how many bytes its tokens should spell."""

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, text: str) -> None:
        for number, part in enumerate(text.split("\n"), self._number):
            self._number = number
            if part:
                start, size = self._lines.get(number, (b"", 0))
                # To compose an accent is not to lose it.
                size += min(len(x.encode()) for x in (part, unicodedata.normalize("NFKC", part)))
                self._lines[number] = (start + part.encode())[:KEPT_BYTES], size

    def restore(self, line: ShadedLine, spelled: int) -> ShadedLine:
        """The line as written. A byte that has no token is one that the model cannot predict."""
        if line.number not in self._lines:
            return line
        start, size = self._lines.pop(line.number)
        text, lost = start.decode(errors="ignore"), max(0, size - spelled)
        if text == line.text and not lost:
            return line
        line = dataclasses.replace(line, bytes=line.bytes + lost, bits=line.bits + 8 * lost)
        shades = np.full(len(start), line.bits_per_byte, np.float32)
        return dataclasses.replace(line, text=text, byte_bits=shades)


class FileScore(NamedTuple):
    path: str
    total: Evaluation


def is_ranked(line: Line) -> bool:
    return min(len(line.text.strip()), line.bytes) >= SHORTEST_RANKED or line.bytes > KEPT_BYTES


def break_tokens(tokenizer: Tokenizer) -> list[int]:
    return [id for id in range(tokenizer.vocab_size) if tokenizer.token_bytes(id)[:1] == b"\n"]


def split_lines(scored: Iterable[Scored], tokenizer: Tokenizer) -> Iterator[ShadedLine | FileScore]:
    """Each line as soon as it has ended, and each document's total after its last line."""
    document = None
    for part in scored:
        document = document or _Document(part.span.name, tokenizer)
        yield from document.add(part)
        if part.span.ends_document:
            yield FileScore(part.span.name, document.total)
            document = None


class _Document:
    def __init__(self, path: str, tokenizer: Tokenizer) -> None:
        self._path, self._tokenizer = path, tokenizer
        self.total = Evaluation()
        self._number = 0
        self._carried = 0.0
        self._unscored = 0
        self._ended_early = False
        self._written = WrittenLines()
        self._open_line()

    def add(self, part: Scored) -> Iterator[ShadedLine]:
        self.total = add_span(self.total, part, self._tokenizer)
        self._written.add(part.span.text)
        data, bits = self._spread(part)
        start = 0
        if data and self._ended_early:
            start, self._ended_early = 1, False
        while stop := data.find(b"\n", start) + 1:
            self._extend(data[start:stop], bits[start:stop])
            yield self._close_line()
            start = stop
        self._extend(data[start:], bits[start:])
        if part.next_break_loss is not None:
            self._extend(b"\n", np.array([part.next_break_loss / math.log(2)], np.float32))
            self._ended_early = True
        if self._ended_early or part.span.ends_document:
            yield from [self._close_line()] if self._text or self._written else []

    def _spread(self, part: Scored) -> tuple[bytes, Losses]:
        """The span's bytes, and the bits of each.

        A token such as "\\n    " says both that one line ends and how the next begins. By the chain
        rule, the break costs what any break would, and the rest belongs to the next line.
        """
        ids = part.span.ids
        data = b"".join(map(self._tokenizer.token_bytes, ids.tolist()))
        sizes = self._tokenizer.byte_lengths[ids[len(ids) - len(part.losses) :]]
        unscored = len(data) - int(sizes.sum())
        starts = unscored + sizes.cumsum() - sizes
        is_break = (np.frombuffer(data + b" ", np.uint8)[starts] == ord("\n")) & (sizes > 0)
        for_break = np.where(is_break, part.break_losses.clip(0, part.losses), 0)
        rest = part.losses - for_break
        nats = np.zeros(len(data) + 1, np.float32)
        nats[unscored:-1] = np.repeat(rest / np.maximum(sizes - is_break, 1), sizes)
        nats[starts[is_break]] = for_break[is_break]
        is_bare = is_break & (sizes == 1)
        nats[starts[is_bare] + 1] += rest[is_bare]
        nats[0] += self._carried
        self._carried, self._unscored = float(nats[-1]), unscored
        return data, nats[:-1] / np.float32(math.log(2))

    def _open_line(self) -> None:
        self._number += 1
        self._text, self._byte_bits = b"", np.empty(0, np.float32)
        self._bytes, self._bits, self._spelled = 0, 0.0, 0

    def _extend(self, data: bytes, bits: Losses) -> None:
        if room := KEPT_BYTES - len(self._text):
            self._text += data[:room]
            self._byte_bits = np.concatenate([self._byte_bits, bits[:room]])
        unscored = min(self._unscored, len(data))
        self._unscored -= unscored
        self._bytes += len(data) - unscored
        self._bits += float(bits.sum())
        self._spelled += len(data.removesuffix(b"\n"))

    def _close_line(self) -> ShadedLine:
        line = ShadedLine(
            path=self._path,
            number=self._number,
            text=self._text.removesuffix(b"\n").decode(errors="ignore"),
            bytes=self._bytes,
            bits=self._bits,
            byte_bits=self._byte_bits,
        )
        line = self._written.restore(line, self._spelled)
        self._open_line()
        return line


def percentile_of(lines: Iterable[Line], percentile: float) -> float:
    values = [line.bits_per_byte for line in lines if is_ranked(line)]
    if not values:
        raise InputError(
            "The validation text has no line long enough to calibrate on. Give a number of bits "
            "per byte."
        )
    if percentile < 100 and len(values) * (100 - percentile) < 100:
        log.warning(
            "The validation text has only %d lines, too few to place p%g, so more lines than that "
            "suggests may be above it.",
            len(values),
            percentile,
        )
    return float(np.percentile(values, percentile, method="higher"))


class Ranking:
    def __init__(self, top: int | None, threshold: float | None) -> None:
        """Keeps the `top` files and lines, or all, and counts the lines above `threshold`."""
        self.threshold = threshold
        self.total = Evaluation()
        self.line_count = 0
        self.lines_above = 0
        self._top = top or math.inf
        self._files: list[tuple[float, int, FileScore]] = []
        self._lines: list[tuple[float, int, ShadedLine]] = []

    def add(self, result: ShadedLine | FileScore) -> None:
        if isinstance(result, FileScore):
            before, added = vars(self.total), vars(result.total)
            self.total = Evaluation(**{name: before[name] + added[name] for name in added})
            heapq.heappush(self._files, (result.total.bits_per_byte, -self.total.documents, result))
            if len(self._files) > self._top:
                heapq.heappop(self._files)
            return
        self.line_count += 1
        self.lines_above += self.is_above(result)
        if self.is_ranked(result):
            self._rank(result)

    def _rank(self, line: ShadedLine) -> None:
        heapq.heappush(self._lines, (line.bits_per_byte, -self.line_count, line))
        if len(self._lines) > self._top:
            heapq.heappop(self._lines)

    def is_ranked(self, line: Line) -> bool:
        return is_ranked(line)

    def count_of(self, line: Line) -> int | None:
        """How many lines a ranked one stands for, if it can stand for others."""
        return None

    def details(self, line: Line) -> dict[str, object]:
        """What JSON says of a line beside its fields."""
        return {}

    def is_above(self, line: Line) -> bool:
        threshold = math.inf if self.threshold is None else self.threshold
        return line.bits_per_byte > threshold and is_ranked(line)

    def files(self) -> list[FileScore]:
        return [file for _, _, file in sorted(self._files, reverse=True)]

    def lines(self) -> list[ShadedLine]:
        return [line for _, _, line in sorted(self._lines, reverse=True)]

    def summary(self) -> str:
        documents, lines = self.total.documents, self.line_count
        text = (
            f"{self.total.bits_per_byte:.2f} bits per byte over {lines:,} line{'s' * (lines != 1)} "
            f"in {documents:,} document{'s' * (documents != 1)}"
        )
        if self.threshold is None:
            return text
        return f"{text}; {self.lines_above or 'none'} above {self.threshold:.2f}"
