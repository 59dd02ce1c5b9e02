"""The most surprising files and lines of a stream."""

import heapq
import math

from fastweight._inference.scoring.evaluation import Evaluation
from fastweight._inference.scoring.lines import FileScore, Line, ShadedLine, is_ranked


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
        if is_ranked(result):
            heapq.heappush(self._lines, (result.bits_per_byte, -self.line_count, result))
            if len(self._lines) > self._top:
                heapq.heappop(self._lines)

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
