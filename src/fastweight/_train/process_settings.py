"""What the trainer changes about its process: signals, random generators, TF32 and memory."""

import contextlib
import dataclasses
import gc
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator

import torch

from fastweight._allocator import as_guest
from fastweight._errors import FastweightError

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
STOP_SIGNALS = {name: getattr(signal, name) for name in _NAMES if hasattr(signal, name)}
# Noted early, for it may die while the text is prepared. By process, for a fork has another parent.
_AGENTS = {os.getpid(): os.getppid()} if "TORCHELASTIC_RUN_ID" in os.environ else {}


@dataclasses.dataclass
class Interruption:
    number: int = 0
    at: float = 0.0
    agent: int | None = None
    """The process id of torchrun's agent, if that started this process."""

    def poll(self) -> int:
        """The number of the signal that asks this process to stop, or 0."""
        # A killed agent passes nothing on, and its orphans would train on and hold the lock.
        if not self.number and self.agent not in (None, os.getppid()):
            self.number, self.at = STOP_SIGNALS["SIGHUP"], time.monotonic()
        return self.number


@contextlib.contextmanager
def deferred_signals() -> Iterator[Interruption]:
    """Note a request to stop instead of obeying it, so that the step can be finished and saved."""
    interruption = Interruption(agent=_AGENTS.get(os.getpid()))

    def note(number: int, frame: object) -> None:
        if not interruption.number:
            interruption.number, interruption.at = number, time.monotonic()
        # Ctrl-C again means now. Some launchers send each signal twice, hence the second's grace.
        elif number == signal.SIGINT and time.monotonic() > interruption.at + 1:
            raise KeyboardInterrupt

    can_handle = threading.current_thread() is threading.main_thread()
    wanted = (
        number
        for name, number in STOP_SIGNALS.items()
        if name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN  # As under nohup.
    )
    before = {number: signal.signal(number, note) for number in wanted if can_handle}
    try:
        yield interruption
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextlib.contextmanager
def using_tf32() -> Iterator[None]:
    """Lets a GPU's tensor cores take the float32 products that autocast leaves."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision == "tf32":  # The older switch may now be unreadable.
        yield
        return
    before, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        yield
    finally:
        matmul.allow_tf32 = before


@contextlib.contextmanager
def leaving_the_process_as_found() -> Iterator[None]:
    """Gives back the memory of a run, and the choice of the current GPU."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    with as_guest():
        try:
            yield
        except FastweightError as error:
            traceback.clear_frames(error.__traceback__)  # They hold the network and open files.
            raise
        finally:
            gc.collect()  # The network is in reference cycles.
            if torch.cuda.is_initialized() and not os.getenv("LOCAL_RANK"):
                torch.cuda.empty_cache()
                torch.cuda.set_device(gpu)


def private_randomness(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Leaves the caller's generators as they were."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)
