"""When long work is saved: soon after every start, and then less and less often."""

import collections
import contextlib
import time
from collections.abc import Iterator

FIRST_SECONDS, USUAL_SECONDS, LONGEST_SECONDS = 2.0, 30.0, 120.0
_USUAL_SHARE, _LARGEST_SHARE = 0.01, 0.1


class SaveSchedule:
    """The wait doubles from 2 s to 30 s, so a process that lives only briefly still gets on.

    Slow saves lengthen it, to keep them to 1% of the time. Past two minutes they may take 10%.
    """

    def __init__(self) -> None:
        self._started = self._last_save = time.monotonic()
        self._durations = collections.deque[float](maxlen=3)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._last_save = time.monotonic()
        self._durations.append(self._last_save - start)

    def is_due(self) -> bool:
        took = min(self._durations, default=0)  # One stall says nothing about the next save.
        affordable = max(min(took / _USUAL_SHARE, LONGEST_SECONDS), took / _LARGEST_SHARE)
        growing = max(FIRST_SECONDS, self._last_save - self._started)
        return time.monotonic() - self._last_save >= min(growing, max(USUAL_SECONDS, affordable))
