"""Tells of a new kind when it first appears, and then of how often it has come again."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator

from fastweight._logs.new_kinds import MOST_KINDS
from fastweight._logs.watcher import LogLine
from fastweight._text.credentials import blank

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 10.0, 3600.0
"""A kind's wait doubles with each count, so one that never stops is told of once an hour."""

Tell = Callable[[LogLine, int], None]
"""Takes a line with its kind's count so far, and how many of those are newly told of."""


@dataclasses.dataclass(slots=True)
class _Told:
    latest: LogLine
    count: int
    at: float
    wait: float


class Alerts:
    def __init__(self, tell: Tell) -> None:
        self._tell = tell
        self._kinds: dict[str, _Told] = {}
        self._lock = threading.Lock()

    def add(self, line: LogLine) -> None:
        with self._lock:
            if line.count == 1 or line.kind not in self._kinds:
                self._forget(line.kind)
                self._tell(_for_telling(line), 1)
                told = _Told(line, line.count, time.monotonic(), FIRST_WAIT_SECONDS)
            else:
                told = self._kinds.pop(line.kind)
            # What was taken for a name may be news, so the next count shows it.
            if told.latest.is_variant and told.latest.count > told.count and not line.is_variant:
                line = dataclasses.replace(told.latest, count=line.count)
            told.latest, self._kinds[line.kind] = line, told
            if len(self._kinds) > MOST_KINDS:
                self._forget(next(iter(self._kinds)))

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """The counts come while the log is silent too, and the last ones however the watch ends."""
        has_ended = threading.Event()

        def keep_time() -> None:
            with contextlib.suppress(OSError):  # The last counts meet it again, and raise it.
                while not has_ended.wait(FIRST_WAIT_SECONDS / 10):
                    self._tell_counts(time.monotonic())

        clock = threading.Thread(target=keep_time, daemon=True)
        clock.start()
        try:
            yield
        finally:
            has_ended.set()
            clock.join()
            self._tell_counts(float("inf"))

    def _tell_counts(self, now: float) -> None:
        with self._lock:
            for told in self._kinds.values():
                if now >= told.at + told.wait:
                    self._tell_count(told)

    def _forget(self, kind: str) -> None:
        if told := self._kinds.pop(kind, None):
            self._tell_count(told)

    def _tell_count(self, told: _Told) -> None:
        if more := told.latest.count - told.count:
            self._tell(_for_telling(told.latest), more)
            now = time.monotonic()
            was_quiet = now - told.at > LONGEST_WAIT_SECONDS + told.wait
            told.wait = (
                FIRST_WAIT_SECONDS if was_quiet else min(2 * told.wait, LONGEST_WAIT_SECONDS)
            )
            told.count, told.at = told.latest.count, now


def _for_telling(line: LogLine) -> LogLine:
    """Alerts are sent on to chats and pagers, which more people read than do the log."""
    return dataclasses.replace(line, text=blank(line.text))
