"""The lock that keeps a second writer out of a run folder, on any file system."""

import contextlib
import errno
import os
from collections.abc import Iterator

import filelock

from fastweight._errors import InputError
from fastweight._progress import log
from fastweight._storage.run_folder import RunFolder

LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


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
