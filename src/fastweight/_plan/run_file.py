"""Claiming a run folder, and the file in it that records its settings."""

import contextlib
import dataclasses
import os
import stat
from collections.abc import Iterator
from typing import Any, Self

from fastweight._config import Settings
from fastweight._errors import DamagedFileError, InputError
from fastweight._files import RUN_FILE, staging_path, write_atomic
from fastweight._model.shape import upgrade_shape
from fastweight._plan.plan import Plan
from fastweight._storage.run_folder import RunFolder, locked
from fastweight._tokens.cache_builder import SampleLimit
from fastweight._tokens.reading_rules import READING_VERSION
from fastweight._versioned_files import RESTORE, hash_json, read_versioned, write_versioned

FORMAT, VERSION = "fastweight-run", 9
_EARLIER_PLAN = {
    "may_quantise": False,
    "most_steps": None,
    "indexed_tokens": 0,
    "echo_tokens": 0,
    "echo_one_in": 32,
    "stray_share": 0.0,
    "init_seed": None,
    "validation_windows": None,
    "validation_tokens": None,
    "stops_if_overfit": False,
    "shards": 1,
    "keeps_whole_gradient": True,
    "failed_micro_batch": None,
    "compile": "auto",
}
"""What earlier releases meant by the fields that they lacked."""
_IGNORE_ALL = b"# This run holds the text that it was trained on.\n*\n"


@dataclasses.dataclass(frozen=True)
class DataRecord:
    """How a run's text was read, which is all that it takes to rebuild a lost cache."""

    flags: Settings = Settings()  # noqa: RUF009 (it is frozen)
    corpus: tuple[str, ...] = ()
    """Where it was, if that is known."""
    reading: int = READING_VERSION
    tokenizer: str | None = None
    """The digest of a tokenizer that was given."""
    tokenizer_sample: SampleLimit | None = None
    """The limit under which one was trained."""

    def to_json(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "flags"}
        return self.flags.given() | own

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        flags: Any = {name: tuple(x) if isinstance(x, list) else x for name, x in content.items()}
        corpus, reading = flags.pop("corpus"), flags.pop("reading")
        tokenizer, sample = flags.pop("tokenizer"), flags.pop("tokenizer_sample")
        return cls(Settings(**flags), corpus, reading, tokenizer, sample and SampleLimit(*sample))


@dataclasses.dataclass(frozen=True)
class RunFile:
    data: DataRecord | None = None
    """None until the text has been read."""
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
        content = read_versioned(run.run_file, FORMAT, VERSION, cure, checksum_since=7)
        if (current := upgrade(content)) is None:
            raise DamagedFileError(
                f"{run.run_file} is damaged or was edited: it does not match its checksum. {cure}"
            )
        data, plan = current
        return cls(data and DataRecord.from_json(data), plan and Plan.from_json(plan))

    def write(self, run: RunFolder) -> None:
        data, plan = self.data and self.data.to_json(), self.plan and self.plan.to_json()
        if data or plan:  # The spare goes first, so that it is never the older one.
            write_versioned(run.spare_run_file, FORMAT, VERSION, {"data": data, "plan": plan})
        write_versioned(run.run_file, FORMAT, VERSION, {"data": data, "plan": plan})


def upgrade(content: dict[str, Any]) -> tuple[Any, Any] | None:
    """The data and the plan as this release would store them. None if an old checksum fails."""
    data, plan = content.get("data", {}), content.get("plan")
    if content["version"] < 7 and content.get("sha256") != hash_json([data, plan]):
        return None
    # A later release has rewritten some old runs without adding what they lacked.
    if data or plan:
        data = {"corpus": [], "reading": 1, "tokenizer": None, "tokenizer_sample": None} | data
    if plan:
        plan = _EARLIER_PLAN | plan | {"shape": upgrade_shape(plan["arch"], plan["shape"])}
    return data or None, plan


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
