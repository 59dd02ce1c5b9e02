"""How library code tells the user what it is doing. The command line draws it."""

import contextlib
import logging
from collections.abc import Callable, Iterator

log = logging.getLogger("fastweight")
"""Notices go to `info` and problems to `warning`. The command line prints both on stderr."""

Update = Callable[[float, str], None]
"""Takes the amount done so far and a short text to show beside the bar."""


class Progress:
    """Shows nothing. The command line passes a subclass that draws bars or prints lines."""

    @contextlib.contextmanager
    def task(self, title: str, total: float | None) -> Iterator[Update]:
        yield lambda done, detail: None


SILENT = Progress()
