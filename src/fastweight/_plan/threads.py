"""How many threads a process should use, and how they wait. Torch heeds affinity, but no quota.

GNU OpenMP's threads spin for milliseconds between two operations. On an idle machine that is the
fastest way to wait, but on a busy one it keeps the core from the very thread that is waited for.
The runtime cannot be told to stop once it is loaded. It does document that it spins only a hundred
rounds while it has more threads than there are processors, so a team of sleeping threads does it.
Unlike a change in the number of working threads, that changes no result.
"""

import contextlib
import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from fastweight._plan.control_groups import cpu_quota

_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_SECONDS_BETWEEN_LOOKS = 0.1
_IDLE_SECONDS = 0.002
"""A server that worked less than this since the last look is idle, and is spared the next."""
_CONTENDED_SHARE = 0.2
"""Of that time, for which the threads between them were ready to run but had no core."""


def usable_cores() -> int:
    """The physical cores, as far as this process's affinity and its container's quota allow."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, cpu_quota()]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    return math.ceil(min(limits))


def chosen_threads() -> int:
    """Without asking torch. The user may have chosen fewer than there are cores."""
    given = [int(x) for name in _COUNT_VARIABLES if (x := os.environ.get(name, "")).isdecimal()]
    return min([usable_cores(), *filter(None, given)])


@contextlib.contextmanager
def threads_within_quota() -> Iterator[None]:
    """For the code that first imports torch. A number that the user has set is left alone."""
    is_chosen = "torch" in sys.modules or os.environ.keys() & set(_COUNT_VARIABLES)
    if is_chosen or math.isinf(cpu_quota()):
        yield
        return
    os.environ.update(dict.fromkeys(_COUNT_VARIABLES, str(usable_cores())))
    try:
        yield
        if torch := sys.modules.get("torch"):
            torch.get_num_threads()  # MKL reads its variable at the first call.
    finally:
        for name in _COUNT_VARIABLES:  # Other programs that this one starts make their own choice.
            os.environ.pop(name, None)


@contextlib.contextmanager
def yielding_when_contended() -> Iterator[None]:
    """It does nothing off Linux, with one thread, or if the user has chosen how threads wait."""
    is_chosen = os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}
    if is_chosen or os.environ.get("OMP_NUM_THREADS") == "1" or not _seconds_without_a_core():
        yield
        return
    stop = threading.Event()
    watcher = threading.Thread(
        target=_watch, args=[stop], name="fastweight-contention", daemon=True
    )
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()


def _seconds_without_a_core() -> dict[str, float]:
    """For each of this process's threads, since it began."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            waits[path.parent.name] = int(path.read_bytes().split()[1]) / 1e9
    return waits


def _watch(stop: threading.Event) -> None:
    before, release = _seconds_without_a_core(), None
    worked = 0.0
    while not stop.wait(_SECONDS_BETWEEN_LOOKS):
        worked, earlier = time.process_time(), worked
        if worked - earlier < _IDLE_SECONDS and release is None:
            continue
        now = _seconds_without_a_core()
        waited = sum(seconds - before.get(thread, 0) for thread, seconds in now.items())
        before, is_contended = now, waited > _CONTENDED_SHARE * _SECONDS_BETWEEN_LOOKS
        if is_contended and release is None:
            release = start_sleeping_team()
        elif release and not is_contended:
            release.set()
            release = None
    if release:
        release.set()


def start_sleeping_team() -> threading.Event | None:
    """It lasts until the event is set. None if GNU OpenMP is not loaded, or not yet."""
    try:
        runtime = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    release, size = threading.Event(), runtime.omp_get_num_procs() + 1

    def lead() -> None:  # A team lives as long as the thread that made it. Its one task is empty.
        runtime.GOMP_parallel(runtime.omp_get_thread_num, None, size, 0)
        release.wait()

    threading.Thread(target=lead, name="fastweight-sleepers", daemon=True).start()
    return release
