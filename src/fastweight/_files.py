"""Writes that survive a kill or a power cut."""

import contextlib
import errno
import hashlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fastweight._errors import FastweightError, InputError

STAGING_SUFFIX = ".partial"
RUN_FILE = "fastweight-run.json"
"""Marks a run folder, both to open it and to keep it out of a corpus."""
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
"""The modes of whatever holds the user's text."""
_RENAME_PAUSES = (0.01, 0.04, 0.15, 0.8, 2.0, 4.0)
_CURES: dict[int | None, str] = {
    None: "Free some space or fix the permissions",  # safetensors does not pass the number on.
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Fix the permissions"),
}


def expand_home(path: str | os.PathLike[str]) -> str:
    """For `~/notes` where no shell has seen it. A name such as `~$draft.txt` stays as it is."""
    name = os.fspath(path)
    return os.path.expanduser(name) if Path(name).parts[:1] == ("~",) else name


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # Its fsync leaves the data in the drive's own cache.
        import fcntl

        with contextlib.suppress(OSError):  # Network mounts have only fsync.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_file(path: Path) -> None:
    # Windows refuses to flush a handle that was opened read-only.
    with path.open("rb+") as file:
        _sync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable. Windows cannot open a folder, and journals names."""
    if os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        # Some network and FUSE mounts have no such call for folders.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """Atomically, over any file at `target`."""
    # Windows refuses while a virus scanner, an indexer or a reader has either one open.
    for pause in _RENAME_PAUSES if sys.platform == "win32" else ():
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(pause)
    return os.replace(source, target)


def staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{STAGING_SUFFIX}")


@contextlib.contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into one message."""
    try:
        yield
    except OSError as error:
        cure = _CURES.get(error.errno, "Check the disk or its mount")
        raise FastweightError(
            f"Could not write {path}: {error.strerror or error}. What was saved before is intact. "
            f"{cure}, then run the same command again."
        ) from error


def may_replace(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    """Whether writing there loses nothing. A rename would also replace a device or a pipe."""
    return not path.exists() or (path.is_file() and (not path.stat().st_size or is_ours(path)))


def write_atomic(path: Path, data: bytes, *, is_private: bool = False) -> None:
    """Replace a file so that a reader finds either the old content or the new, never a part."""
    staged = staging_path(path)
    with explain_write_errors(path):
        try:
            if is_private:
                staged.unlink(missing_ok=True)  # One that a kill left would keep its mode.
                staged.touch(PRIVATE_FILE)
            with staged.open("wb") as file:
                file.write(data)
                file.flush()
                _sync(file.fileno())
            rename(staged, path)
        finally:
            with contextlib.suppress(OSError):
                staged.unlink(missing_ok=True)
        sync_folder(path.parent)


def require_empty(folder: Path) -> None:
    with explain_write_errors(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} already holds something. Give a new or empty folder.")


@contextlib.contextmanager
def staged_folder(path: Path, *, is_private: bool = False) -> Iterator[Path]:
    """Yield an empty folder that becomes `path`, whole, when the block ends without an error.

    `path` must not exist, or be empty: no system can rename over a folder that has content.
    """
    staged = staging_path(path)
    with explain_write_errors(path):
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(PRIVATE_FOLDER if is_private else 0o777, parents=True)
        try:
            yield staged
            for each in sorted(staged.rglob("*")):
                (sync_folder if each.is_dir() else sync_file)(each)
            sync_folder(staged)
            if path.is_dir():
                path.rmdir()
            rename(staged, path)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        sync_folder(path.parent)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
