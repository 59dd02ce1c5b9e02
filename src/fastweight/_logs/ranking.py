"""Ranks a log's kinds of line, so that each is shown once."""

import dataclasses
import heapq

from fastweight._inference.scoring.lines import Line, Ranking, ShadedLine
from fastweight._logs.new_kinds import MOST_KINDS
from fastweight._logs.watcher import LogLine
from fastweight._text.wording import counted


@dataclasses.dataclass(slots=True)
class _Kind:
    first: LogLine
    count: int = 0


class KindRanking(Ranking):
    """The new kinds by their surprise, and then the normal ones from the rarest."""

    def __init__(self, top: int | None, threshold: float | None) -> None:
        super().__init__(top, threshold)
        self._kinds: dict[tuple[str, bool], _Kind] = {}
        self._kinds_above = 0

    def is_ranked(self, line: Line) -> bool:
        return isinstance(line, LogLine) and not line.is_folded

    def is_above(self, line: Line) -> bool:
        return isinstance(line, LogLine) and line.count > 0

    def _rank(self, line: ShadedLine) -> None:
        assert isinstance(line, LogLine)
        self._kinds_above += line.count == 1
        self._kinds.setdefault(_key(line), _Kind(line)).count += 1
        if len(self._kinds) > self._top + MOST_KINDS:
            self._kinds = {_key(kind.first): kind for kind in self._ranked()}

    def _ranked(self) -> list[_Kind]:
        kept = int(min(self._top, len(self._kinds)))
        return heapq.nsmallest(
            kept, self._kinds.values(), lambda kind: (-kind.first.bits_per_byte, kind.count)
        )

    def lines(self) -> list[ShadedLine]:
        return [kind.first for kind in self._ranked()]

    def count_of(self, line: Line) -> int:
        assert isinstance(line, LogLine)
        return self._kinds[_key(line)].count

    def details(self, line: Line) -> dict[str, object]:
        assert isinstance(line, LogLine)
        return {"kind": line.kind, "above": self.is_above(line)}

    def summary(self) -> str:
        read = f"{counted(self.line_count, 'line')} in {counted(self.total.documents, 'document')}"
        above = f" above {self.threshold:.2f}" if self.threshold else ""
        if not self.lines_above:
            return f"{read}; none new{above}"
        return f"{read}; {self.lines_above:,} new{above}, of {counted(self._kinds_above, 'kind')}"


def _key(line: LogLine) -> tuple[str, bool]:
    return line.kind, line.bits > 0
