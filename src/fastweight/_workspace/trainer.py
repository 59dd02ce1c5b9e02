"""The process that trains a folder's model, and the server's hold on it.

It prints the share that is done, or last of all why it failed. It ends when its standard input
closes, which happens however the server ends.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from fastweight._config import Settings
from fastweight._errors import FastweightError
from fastweight._plan.threads import threads_within_quota, usable_cores, yielding_when_contended
from fastweight._progress import Progress, Update
from fastweight._workspace.model_cache import Entry, Record

QUICK_SECONDS = 9
SMALL_CHARACTERS = 100_000
"""A full training on less takes no longer than a quick one."""
_MOST_CHARACTERS_READ, _DEFAULT_EPOCHS, _MOST_BACKGROUND_THREADS = 16e6, 8, 4
_FAILED = 2


class Trainer:
    def __init__(self, entry: Entry, is_awaited: bool, base: str | None = None) -> None:
        """Starts the training that the entry has set up. Unless it `is_awaited`, it gives way."""
        threads = str(max(1, min(usable_cores() // 2, _MOST_BACKGROUND_THREADS)))
        modest = {} if is_awaited else {"OMP_NUM_THREADS": threads, "RAYON_NUM_THREADS": threads}
        # With -P and another working folder, no module of the project's can stand in for ours.
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                __name__,
                entry.path,
                "" if is_awaited else "nice",
                base or "",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=entry.path,
            env=os.environ | modest,
            process_group=0,  # Ctrl-C is for the server, which would take it for a failure here.
            text=True,
            errors="replace",
        )

    def wait(self, update: Update) -> None:
        with self._process as process:
            assert process.stdout is not None
            last_words = ""
            for line in map(str.strip, process.stdout):
                if line.isdigit():
                    update(int(line) / 100, "")
                else:
                    last_words = line
            status = process.wait()
        if status:
            raise FastweightError(last_words if status == _FAILED else "The trainer was stopped.")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class _Percentages(Progress):
    @contextlib.contextmanager
    def task(self, title: str, total: float | None) -> Iterator[Update]:
        shown = -1

        def update(done: float, detail: str) -> None:
            nonlocal shown
            if title == "Training" and int(100 * done) > shown:
                print(shown := int(100 * done), flush=True)

        yield update


def _length(record: Record) -> dict[str, Any]:
    """A full training is an amount of work, so a busy machine delays it but does not harm it."""
    if record.is_quick:  # The server indexes the whole tree for itself.
        return {"time": QUICK_SECONDS, "max_tokens": 1 << 20}
    epochs = _MOST_CHARACTERS_READ / record.characters
    return {"epochs": epochs} if epochs < _DEFAULT_EPOCHS else {}


def _train(entry: Entry, base: str, started: float) -> None:
    from fastweight._train.launch import launch
    from fastweight._train.resolve import Request

    # The tree has left out what it should.
    given = {"device": "cpu", "keep_secrets": True, "keep_checkpoints": 2}
    own = {"base": base} if base else _length(Record.read(entry.training))
    settings = Settings.parse(given | own)
    request = Request.of([entry.corpus], entry.run, settings, _Percentages(), started)
    with threads_within_quota(), yielding_when_contended():
        if launch(request).stop_reason.startswith("SIG"):
            sys.exit(1)
    entry.keep_model(request.run.best)


def _end_with_the_server() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)  # The run resumes from its last checkpoint.


def _main(path: str, nice: str, base: str) -> None:
    started, entry = time.monotonic(), Entry(Path(path))
    if nice:
        # On Linux each thread has a priority of its own, and NumPy has started some.
        for thread in psutil.Process().threads() if sys.platform == "linux" else ():
            os.setpriority(os.PRIO_PROCESS, thread.id, 19)
        psutil.Process().nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 19))
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    try:
        _train(entry, base, started)
    except Exception as error:
        shutil.rmtree(entry.training, ignore_errors=True)  # It is damaged, or it fills the disk.
        print(error if isinstance(error, FastweightError) else repr(error), flush=True)
        os._exit(_FAILED)
    os._exit(0)  # Somebody may be waiting, and torch takes half a second to unload.


if __name__ == "__main__":
    _main(*sys.argv[1:])
