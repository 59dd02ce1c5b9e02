"""The first second of a command, which counts against `--time`."""

import contextlib
import gc
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator

_started = time.monotonic()


def mark_start(started: float | None) -> None:
    global _started
    _started = time.monotonic() if started is None else started


def command_started() -> float:
    return _started


def keep_few_matrix_kernels() -> None:
    """oneDNN and torch keep one for each of 1,024 shapes, which a server fills with over 100 MB."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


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
        gc.collect()  # The import's garbage holds its callers' frames, and so all that they make.
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def loading_torch() -> Iterator[Callable[[], object]]:
    """Gives a call that starts to import torch on another thread. The exit waits for that."""
    from concurrent.futures import ThreadPoolExecutor

    def load() -> None:
        with quick_imports():
            importlib.import_module("torch")

    with ThreadPoolExecutor(1, "fastweight-import") as worker:
        yield lambda: worker.submit(load)  # If it fails, so will the next import, and say why.


def wait_for_torch() -> None:
    """If another thread is importing it."""
    if "torch" in sys.modules:
        importlib.import_module("torch")
