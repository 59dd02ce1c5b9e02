"""Claiming a run folder, and the file in it that records its settings."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any, Self

import filelock

from fastweight._errors import InputError
from fastweight._files import RUN_FILE, hash_json, read_versioned, staging_path, write_versioned
from fastweight._plan.plan import Plan
from fastweight._storage.run_folder import RunFolder

FORMAT, VERSION = "fastweight-run", 6


@dataclasses.dataclass(frozen=True)
class RunFile:
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The settings with which the corpus was read. `corpus` is where it was, and
    `reading` is the cache's version of the rules, in case the cache is lost."""
    plan: Plan | None = None
    """None until training begins."""

    @classmethod
    def read(cls, run: RunFolder) -> Self:
        if not run.run_file.is_file():
            raise InputError(
                f"{run.path} is not a run folder: it has no {RUN_FILE}. "
                "Give the folder that was passed to `fastweight train` as --out."
            )
        content = read_versioned(run.run_file, FORMAT, VERSION)
        data, plan = content.get("data", {}), content.get("plan")
        # One changed digit would still parse, and the run would go on to other weights.
        if content.get("sha256") != hash_json([data, plan]):
            raise InputError(
                f"{run.run_file} is damaged or was edited: it does not match its checksum. "
                "Restore it, and change settings with the flags of `fastweight train`."
            )
        return cls(data, plan and Plan.from_json(plan))

    def write(self, run: RunFolder) -> None:
        plan = self.plan and self.plan.to_json()
        content = {"data": self.data, "plan": plan, "sha256": hash_json([self.data, plan])}
        write_versioned(run.run_file, FORMAT, VERSION, content)


@contextlib.contextmanager
def claim(run: RunFolder) -> Iterator[None]:
    """Have a run, new or old, to oneself. The system frees the lock however the process ends."""
    created = [path for path in (run.path, *run.path.parents) if not os.path.exists(path)]
    lock = filelock.FileLock(run.lock, timeout=0)
    try:
        ours = {run.lock, staging_path(run.run_file), run.path / "lost+found"}
        if not (created or run.run_file.exists() or set(run.path.iterdir()) <= ours):
            raise InputError(
                f"{run.path} holds other things and is not a run. Give a new or empty --out folder."
            )
        run.path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another fastweight process is working on {run.path}. Stop it, or give another --out."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot use {run.path} as a run folder: {error.strerror}. Give another --out."
        ) from error
    is_new = not run.run_file.exists()
    try:
        if is_new:
            RunFile().write(run)
        yield
    finally:
        # Bad input leaves nothing behind, not even an empty run.
        is_unused = is_new and not run.data.exists()
        if is_unused:
            run.run_file.unlink(missing_ok=True)
        lock.release()
        if is_unused:
            run.lock.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for path in created:
                    path.rmdir()
