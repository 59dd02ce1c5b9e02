"""What the trainer changes about its process: signals, the allocator and the random generators."""

import contextlib
import ctypes
import dataclasses
import platform
import signal
import threading
import time
from collections.abc import Iterator

import torch

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1")
STOP_SIGNALS = {name: getattr(signal, name) for name in _NAMES if hasattr(signal, name)}


@dataclasses.dataclass
class Interruption:
    number: int = 0
    at: float = 0.0


@contextlib.contextmanager
def deferred_signals() -> Iterator[Interruption]:
    """Note a request to stop instead of obeying it, so that the step can be finished and saved."""
    interruption = Interruption()

    def note(number: int, frame: object) -> None:
        if not interruption.number:
            interruption.number, interruption.at = number, time.monotonic()
        # Ctrl-C again means now. Some launchers send each signal twice, hence the second's grace.
        elif number == signal.SIGINT and time.monotonic() > interruption.at + 1:
            raise KeyboardInterrupt

    can_handle = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in STOP_SIGNALS.values() if can_handle}
    try:
        yield interruption
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def keep_freed_memory() -> None:
    """glibc gives large blocks back at once, so each step would fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)


def private_randomness(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Leaves the caller's generators as they were."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)
