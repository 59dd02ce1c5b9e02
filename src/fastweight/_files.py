"""Writes that survive a kill or a power cut, and versioned JSON files."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastweight._errors import FastweightError, InputError

STAGING_SUFFIX = ".partial"
RUN_FILE = "fastweight-run.json"
"""Marks a run folder, both to open it and to keep it out of a corpus."""


def expand_home(path: str | os.PathLike[str]) -> str:
    """For `~/notes` where no shell has seen it. A name such as `~$draft.txt` stays as it is."""
    name = os.fspath(path)
    return os.path.expanduser(name) if Path(name).parts[:1] == ("~",) else name


def sync_file(path: Path) -> None:
    # Windows refuses to flush a handle that was opened read-only.
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable. Windows cannot open a folder, and journals names."""
    if os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{STAGING_SUFFIX}")


@contextlib.contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into one message."""
    try:
        yield
    except OSError as error:
        raise FastweightError(
            f"Could not write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or fix the permissions, then run the same command again."
        ) from error


def may_replace(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    """Whether writing there loses nothing. A rename would also replace a device or a pipe."""
    return not path.exists() or (path.is_file() and (not path.stat().st_size or is_ours(path)))


def write_atomic(path: Path, data: bytes) -> None:
    """Replace a file so that a reader finds either the old content or the new, never a part."""
    staged = staging_path(path)
    with explain_write_errors(path):
        try:
            with staged.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(staged, path)
        finally:
            with contextlib.suppress(OSError):
                staged.unlink(missing_ok=True)
        sync_folder(path.parent)


def require_empty(folder: Path) -> None:
    with explain_write_errors(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} already holds something. Give a new or empty folder.")


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `path`, whole, when the block ends without an error.

    `path` must not exist, or be empty: no system can rename over a folder that has content.
    """
    staged = staging_path(path)
    with explain_write_errors(path):
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        try:
            yield staged
            for each in sorted(staged.rglob("*")):
                (sync_folder if each.is_dir() else sync_file)(each)
            sync_folder(staged)
            if path.is_dir():
                path.rmdir()
            os.rename(staged, path)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        sync_folder(path.parent)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def encode_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, allow_nan=False) + "\n").encode()


def write_versioned(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    write_atomic(path, encode_json({"format": kind, "version": version, **content}))


def read_versioned(path: Path, kind: str, newest_version: int) -> dict[str, Any]:
    """Read what `write_versioned` wrote, refusing other files and those of a later release."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Check the path, or restore it from a copy."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from error
    if (
        not isinstance(content, dict)
        or content.get("format") != kind
        or type(content.get("version")) is not int
    ):
        raise InputError(f"{path} is not a {kind} file. Check the path, or restore it from a copy.")
    refuse_newer_version(path, content["version"], newest_version)
    return content


def refuse_newer_version(path: Path, version: object, newest_version: int) -> None:
    if isinstance(version, int) and version > newest_version:
        raise InputError(
            f"{path} has format version {version}, but this release reads up to {newest_version}. "
            "Upgrade fastweight."
        )
