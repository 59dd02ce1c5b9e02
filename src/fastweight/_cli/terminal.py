"""What every command writes: notices and progress on stderr, results on stdout."""

import contextlib
import errno
import json
import logging
import math
import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TextIO, cast

from cyclopts import Parameter

from fastweight._escaping import harmless
from fastweight._progress import Progress, Update, log

JsonFlag = Annotated[bool, Parameter(name="--json", help="Print the result as one JSON object.")]

_SECONDS_BETWEEN_LINES = 5.0
_JSON = json.JSONEncoder(allow_nan=False)


def is_rank_zero() -> bool:
    """Under torchrun, only the first process reports."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def abandon(stream: TextIO) -> None:
    """After a failed write, Python would fail again when it flushes at exit."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def is_closed_terminal(error: OSError) -> bool:
    """Whether a write to stdout failed for that reason, rather than for a bad disk."""
    is_hang_up = error.errno == errno.EIO and not error.filename
    return is_hang_up and stat.S_ISCHR(os.fstat(sys.stdout.fileno()).st_mode)


def say(text: str) -> None:
    try:
        print(harmless(text), file=sys.stderr, flush=True)
    except OSError:
        # Ctrl-C also ends a `tee`, and a log's disk can fill. Neither may keep a run from saving.
        abandon(sys.stderr)


def show_error(message: str) -> None:
    say(f"error: {message}")


def show_result(text: str, end: str = "\n") -> None:
    show_styled(harmless(text), end)


def show_styled(text: str, end: str = "\n") -> None:
    """The caller has made all but its own colours harmless."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def show_json(result: Mapping[str, Any]) -> None:
    sys.stdout.write(_JSON.encode(result) + "\n")


@contextlib.contextmanager
def even_without_a_terminal() -> Iterator[None]:
    """For the last words of a command whose work is on the disk, and has succeeded."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        if not is_closed_terminal(error):
            raise
        abandon(sys.stdout)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextlib.contextmanager
def show_notices() -> Iterator[None]:
    handler, level, propagate = _Notices(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO if is_rank_zero() else logging.WARNING)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


class _Lines(Progress):
    """A plain line every few seconds, for logs and pipes."""

    @contextlib.contextmanager
    def task(self, title: str, total: float | None) -> Iterator[Update]:
        last_shown = -math.inf if title == "Training" else time.monotonic()

        def update(done: float, detail: str) -> None:
            nonlocal last_shown
            if time.monotonic() - last_shown >= _SECONDS_BETWEEN_LINES:
                last_shown = time.monotonic()
                share = f" {done / total:4.0%}" if total else ""
                say(f"{title}{share}  {detail}".rstrip())

        yield update


class _Stderr:
    """Takes what is written even after the terminal has closed, as `say` does."""

    def __init__(self) -> None:
        self._stream = sys.stderr  # rich replaces `sys.stderr` while a bar is shown.

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            abandon(self._stream)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Bars(Progress):
    @contextlib.contextmanager
    def task(self, title: str, total: float | None) -> Iterator[Update]:
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        columns = (
            progress.BarColumn(bar_width=None, table_column=Column(ratio=1, min_width=4)),
            progress.TextColumn("{task.description}", markup=False),
        )
        with progress.Progress(
            *columns,
            console=Console(file=cast(TextIO, _Stderr())),
            transient=True,
            expand=True,
            refresh_per_second=4,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task(title, total=total)
            label = "" if title == "Training" else f"{title}  "
            yield lambda done, detail: bar.update(
                task, completed=done, description=harmless(label + detail)
            )


def terminal_progress() -> Progress:
    if not is_rank_zero():
        return Progress()
    return _Bars() if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else _Lines()
