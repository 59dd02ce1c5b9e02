"""Finds the files of ignore rules that a repository has besides its .gitignore files."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

from fastweight._errors import InputError

_SECONDS_FOR_GIT = 30


def exclude_files(top: Path) -> list[Path]:
    """The user's and then the repository's own. A later one overrules an earlier one."""
    git_folder = _followed(top / ".git", top / ".git")
    shared = _followed(git_folder, git_folder / "commondir")  # By all its work trees.
    return [top / _excludes_file(git_folder), shared / "info" / "exclude"]


def _followed(path: Path, pointer: Path) -> Path:
    """Where the file `pointer` leads, or `path` if there is no such file."""
    with contextlib.suppress(OSError):
        if pointer.is_file():
            target = os.fsdecode(pointer.read_bytes()).removeprefix("gitdir:").strip()
            return pointer.parent / target
    return path


def _excludes_file(git_folder: Path) -> str:
    """Only git knows all the places of its settings. Asking for one runs nothing else."""
    usual = os.path.join(os.getenv("XDG_CONFIG_HOME") or "~/.config", "git", "ignore")
    if (git := shutil.which("git")) is None:
        return os.path.expanduser(usual)
    command = [git, f"--git-dir={git_folder}", "config", "--path", "-z", "core.excludesFile"]
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS_FOR_GIT
        )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise _unknown(git_folder, str(error)) from error
    if answer.returncode not in (0, 1):  # 1 means that it is not set.
        raise _unknown(git_folder, " ".join(answer.stderr.decode(errors="replace").split()))
    return os.fsdecode(answer.stdout[:-1]) if answer.stdout else os.path.expanduser(usual)


def _unknown(git_folder: Path, cause: str) -> InputError:
    return InputError(
        f"Cannot tell which files {git_folder} ignores, since git cannot read its settings "
        f"({cause}). Correct them."
    )
