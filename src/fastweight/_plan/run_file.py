"""Claiming a run folder, and the file in it that records its settings."""

import contextlib
import dataclasses
import os
import stat
from collections.abc import Iterator
from typing import Any, Self

from fastweight._errors import DamagedFileError, InputError
from fastweight._files import RUN_FILE, staging_path, write_atomic
from fastweight._plan.plan import Plan
from fastweight._storage.run_folder import RunFolder
from fastweight._storage.run_lock import locked
from fastweight._versioned_files import RESTORE, hash_json, read_versioned, write_versioned

FORMAT, VERSION = "fastweight-run", 9
_CHECKSUM_SINCE = 7
_IGNORE_ALL = b"# This run holds the text that it was trained on.\n*\n"


@dataclasses.dataclass(frozen=True)
class RunFile:
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The settings with which the corpus was read. `corpus` is where it was. Three more serve
    to rebuild a lost cache: `reading` is the version of the rules, `tokenizer` is the digest of a
    given tokenizer, and `tokenizer_sample` is the limit under which one was trained."""
    plan: Plan | None = None
    """None until training begins."""

    @classmethod
    def read(cls, run: RunFolder) -> Self:
        if not run.is_run:
            raise InputError(
                f"{run.path} is not a run folder: it has no {RUN_FILE}. "
                "Give the folder that was passed to `fastweight train` as --out."
            )
        cure = RESTORE
        with contextlib.suppress(InputError):
            read_versioned(run.spare_run_file, FORMAT, VERSION)
            cure = f"Copy {run.spare_run_file} to that name."
        if run.run_file.exists():
            cure += " Only flags can change the settings of a run."
        content = read_versioned(
            run.run_file, FORMAT, VERSION, cure, checksum_since=_CHECKSUM_SINCE
        )
        data, plan = content.get("data"), content.get("plan")
        is_early = content["version"] < _CHECKSUM_SINCE
        if is_early and content.get("sha256") != hash_json([data, plan]):
            raise DamagedFileError(
                f"{run.run_file} is damaged or was edited: it does not match its checksum. {cure}"
            )
        return cls(data or {}, plan and Plan.from_json(plan))

    def write(self, run: RunFolder) -> None:
        content = {"data": self.data, "plan": self.plan and self.plan.to_json()}
        if self.data or self.plan:  # The spare goes first, so that it is never the older one.
            write_versioned(run.spare_run_file, FORMAT, VERSION, content)
        write_versioned(run.run_file, FORMAT, VERSION, content)


def has_spare(run: RunFolder) -> bool:
    spare = run.spare_run_file
    return spare.is_file() and spare.read_bytes() == run.run_file.read_bytes()


def _keep_to_its_owner(run: RunFolder) -> None:
    """Only once, so that an owner who then opens it to others has the last word."""
    rules = run.gitignore.read_bytes() if run.gitignore.is_file() else b""
    if _IGNORE_ALL.splitlines()[0] in rules:
        return
    for folder in (run.path, run.data):
        # It may be another's, as a container's volume is. A sticky one, like /tmp, is everyone's.
        with contextlib.suppress(OSError):
            if not (mode := folder.stat().st_mode) & stat.S_ISVTX:
                folder.chmod(mode & ~(stat.S_IRWXG | stat.S_IRWXO))
    write_atomic(run.gitignore, (rules + b"\n" + _IGNORE_ALL).lstrip())


@contextlib.contextmanager
def claim(run: RunFolder) -> Iterator[None]:
    """Have a run, new or old, to oneself."""
    created = [path for path in (run.path, *run.path.parents) if not os.path.exists(path)]
    stack = contextlib.ExitStack()
    try:
        ours = {run.lock, run.lease, staging_path(run.run_file), run.path / "lost+found"}
        if not (created or run.is_run or set(run.path.iterdir()) <= ours):
            raise InputError(
                f"{run.path} holds other things and is not a run. Give a new or empty --out folder."
            )
        run.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(run))
    except OSError as error:
        raise InputError(
            f"Cannot use {run.path} as a run folder: {error.strerror}. Give another --out."
        ) from error
    is_new = not run.is_run
    try:
        if is_new:
            RunFile().write(run)
        _keep_to_its_owner(run)
        yield
    finally:
        # Bad input leaves nothing behind, not even an empty run.
        is_unused = is_new and not run.data.exists()
        if is_unused:
            run.gitignore.unlink(missing_ok=True)
            run.run_file.unlink(missing_ok=True)
        stack.close()
        if is_unused:
            run.lock.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for path in created:
                    path.rmdir()
