"""The first second of a command, which counts against `--time`."""

import contextlib
import gc
import sys
import time
from collections.abc import Iterator

_started = time.monotonic()


def mark_start() -> None:
    global _started
    _started = time.monotonic()


def command_started() -> float:
    return _started


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """Torch makes a million objects that live for ever. Scanning them slows its import and exit."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
