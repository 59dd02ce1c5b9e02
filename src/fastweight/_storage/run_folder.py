"""Where things are in a run folder, which can be moved, and the lock that keeps others out."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from fastweight._errors import InputError
from fastweight._files import RUN_FILE
from fastweight._progress import log

LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run_file = path / RUN_FILE
        """Marks the folder as a run, and holds its settings."""
        self.spare_run_file = self.run_file.with_suffix(".spare.json")
        """A copy, since nothing else could make up for the loss of the run file."""
        self.lock = path / ".lock"
        self.lease = path / ".lease"
        """Takes the lock's place where the file system has none."""
        self.gitignore = path / ".gitignore"
        self.data = path / "data"
        self.best = path / "best"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        """One line per step, and the same lines however often the run was interrupted."""
        self.events = path / "events.jsonl"
        """What depends on the clock: starts, speed and stops."""

    @property
    def is_run(self) -> bool:
        return self.run_file.is_file() or self.spare_run_file.is_file()


def find_run(model: str | os.PathLike[str]) -> RunFolder | None:
    """The run that MODEL is, or is the best model of."""
    path = Path(model).resolve()
    run = RunFolder(path.parent if RunFolder(path.parent).best == path else path)
    return run if run.is_run else None


@contextlib.contextmanager
def locked(run: RunFolder) -> Iterator[None]:
    try:
        lock = _acquire(run)
    except filelock.Timeout:
        raise InputError(
            f"Another fastweight process is working on {run.path}. Stop it, or give another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _acquire(run: RunFolder) -> filelock.BaseFileLock:
    # The system frees this one however the process ends. The library's own fallback is a marker,
    # which a dead machine would leave for ever.
    lock = filelock.FileLock(run.lock, fallback_to_soft=False)
    try:
        lock.acquire(timeout=0)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return _acquire_lease(run)
    return lock


def _acquire_lease(run: RunFolder) -> filelock.BaseFileLock:
    def give_way(compromise: object) -> None:
        log.error("This process has lost its hold on %s, and stops. Run it again.", run.path)
        os._exit(1)  # As a kill would. An orderly stop would write beside the new holder.

    lease = filelock.SoftFileLease(run.lease, lease_duration=LEASE_SECONDS, on_compromise=give_way)
    try:
        lease.acquire(timeout=0)
    except filelock.Timeout:
        log.info(
            f"{run.path} is marked as in use, and its file system has no locks. Waiting "
            f"{LEASE_SECONDS:g} s to see whether the process that marked it is alive."
        )
        lease.acquire(timeout=1.2 * LEASE_SECONDS)
    return lease
