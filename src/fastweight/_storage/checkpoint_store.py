"""A folder of checkpoints that no kill, power cut or full disk can leave without a whole one.

A folder gets or loses a checkpoint's name only by a rename, and only to a name that is free, which
is all that Windows allows:

    .step-N.partial  ->  step-N  ->  step-N.replaced  ->  .step-N.discarded
    being written        whole       whole, but saved     being deleted
                                     again since
"""

import math
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fastweight._errors import DamagedFileError, InputError
from fastweight._files import (
    STAGING_SUFFIX,
    explain_write_errors,
    file_sha256,
    rename,
    staging_path,
    sync_folder,
    write_atomic,
)
from fastweight._progress import log
from fastweight._storage.tensor_files import LazyTensors, write_tensors
from fastweight._versioned_files import encode_json, read_versioned

FORMAT = "fastweight-checkpoint"
VERSION = 1
STATE_FILE = "state.json"
CHECKSUM_FILE = "checksums.sha256"
TENSOR_SUFFIX = ".safetensors"

# Safe on every file system, and never one of the hidden files that file managers leave about.
FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_CHECKSUM_LINE = re.compile(rf"([0-9a-f]{{64}})  ({FILE_NAME.pattern})\n")
_REPLACED = ".replaced"
_DISCARDED = ".discarded"
_CHECKPOINT_NAME = re.compile(rf"step-([0-9]{{8,}})({re.escape(_REPLACED)})?")


class DamageError(Exception):
    """The checkpoint is not as it was written. The message says how."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose checksums were right when it was loaded."""

    step: int
    path: Path
    state: Any

    def tensors(self, stem: str) -> Mapping[str, Tensor]:
        """The tensors saved under `stem` or its parts `stem-00000`..., each read on demand."""
        wanted = re.compile(rf"{re.escape(stem)}(-[0-9]{{5,}})?")
        files = _tensor_files(self.path)
        parts = [file for file in files if wanted.fullmatch(file.stem)]
        if not parts:
            stems = ", ".join(file.stem for file in files) or "none"
            raise InputError(f"{self.path} has no tensors called {stem!r}. It has: {stems}.")
        return LazyTensors(parts)


def _encode_state(step: int, state: Any) -> bytes:
    try:
        return encode_json({"format": FORMAT, "version": VERSION, "step": step, "state": state})
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The checkpoint's state is not JSON ({error}). Use only dicts, lists, text, finite "
            "numbers, booleans and None."
        ) from error


def _seal(folder: Path, step: int, state: Any) -> None:
    """Add the state and the checksums to a folder of tensor files."""
    write_atomic(folder / STATE_FILE, _encode_state(step, state))
    # The state comes last, so a list that was cut short anywhere lacks it.
    files = [*_tensor_files(folder), folder / STATE_FILE]
    lines = (f"{file_sha256(file)}  {file.name}\n" for file in files)
    write_atomic(folder / CHECKSUM_FILE, "".join(lines).encode())


def open_checked(folder: Path, step: int) -> Checkpoint:
    """Check every byte. Raises DamageError, or InputError if it is whole but not ours to read."""
    try:
        checksums = _read_checksums(folder / CHECKSUM_FILE)
        # The checksum precedes the version, or a flipped digit would pass for a later format.
        _check(folder / STATE_FILE, checksums)
        content = read_versioned(folder / STATE_FILE, FORMAT, VERSION, checksum_since=math.inf)
        for file in sorted({*_tensor_files(folder), *(folder / name for name in checksums)}):
            if file.name != STATE_FILE:
                _check(file, checksums)
    except PermissionError as error:
        raise InputError(f"Cannot read {error.filename}. Fix its permissions.") from error
    except FileNotFoundError as error:
        raise DamageError(f"{Path(error.filename).name} is missing") from error
    except OSError as error:
        raise DamageError(str(error)) from error
    if content.get("step") != step or "state" not in content:
        raise DamageError(f"{STATE_FILE} is not that of step {step}")
    return Checkpoint(step, folder, content["state"])


def _tensor_files(folder: Path) -> list[Path]:
    files = (file for file in folder.glob(f"*{TENSOR_SUFFIX}") if FILE_NAME.fullmatch(file.name))
    return sorted(files, key=lambda file: file.name)


def _read_checksums(path: Path) -> dict[str, str]:
    text = path.read_bytes().decode("ascii", errors="replace")
    if _CHECKSUM_LINE.sub("", text):
        raise DamageError(f"{path.name} is malformed")
    return {name: checksum for checksum, name in _CHECKSUM_LINE.findall(text)}


def _check(file: Path, checksums: Mapping[str, str]) -> None:
    if file.name not in checksums:
        raise DamageError(f"{CHECKSUM_FILE} does not list {file.name}")
    if file_sha256(file) != checksums[file.name]:
        raise DamageError(f"{file.name} does not match its checksum")


class CheckpointStore:
    """Saves checkpoints in `folder`, keeps the newest `keep`, and loads the newest whole one.

    The public methods are `save` and `load_latest`. One process at a time may save in a folder.
    """

    def __init__(self, folder: str | os.PathLike[str], keep: int = 3) -> None:
        if type(keep) is not int or keep < 1:
            raise InputError(f"keep must be a whole number of at least 1, not {keep!r}.")
        self._folder = Path(folder)
        self._keep = keep
        # Written or checked by this object, so that pruning need not read them at every save.
        self._known_whole: set[Path] = set()

    def save(self, step: int, tensors: Mapping[str, Mapping[str, Tensor]], state: Any) -> Path:
        """Store `tensors` (file stem -> name -> tensor) and JSON `state`, and return the folder.

        A checkpoint of the same step is replaced. A save that fails leaves the others whole.
        """
        _check_stems(tensors)
        _encode_state(step, state)  # Refuse a bad state before the slow part.
        staged = self._begin(step)
        try:
            for stem, named in tensors.items():
                write_tensors(staged / f"{stem}{TENSOR_SUFFIX}", named)
            return self._commit(step, state)
        except BaseException:
            self._abort(step)
            raise

    def load_latest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if there is not even a damaged one.

        Warns of each damaged checkpoint that it passes over, and changes nothing on disk.
        """
        self._known_whole.clear()
        damage = []
        for step, path in self._newest_first():
            try:
                checkpoint = open_checked(path, step)
            except DamageError as error:
                log.warning("The checkpoint %s is damaged and was passed over: %s.", path, error)
                damage.append(f"{path.name}: {error}")
            else:
                self._known_whole.add(path)
                return checkpoint
        if damage:
            raise DamagedFileError(
                f"Every checkpoint in {self._folder} is damaged ({'; '.join(damage)}). "
                "Restore one from a copy, or use a new folder to start over."
            )
        return None

    # The phases of `save` are internal. With several processes rank 0 begins, all write
    # tensors into `_staging(step)`, and rank 0 commits or aborts, with a barrier in between.

    def _staging(self, step: int) -> Path:
        return staging_path(self._path(step))

    def _begin(self, step: int) -> Path:
        staged = self._staging(step)
        for other, path in self._newest_first():
            # Checking the same step too refuses to replace a checkpoint of a later format.
            if other >= step and self._is_whole(other, path) and other > step:
                raise InputError(
                    f"Cannot save step {step}: {path} is later, and would be loaded instead. "
                    "Resume from it, delete it, or use another folder."
                )
        with explain_write_errors(self._folder):
            if not self._folder.is_dir():
                self._folder.mkdir(parents=True, exist_ok=True)
                sync_folder(self._folder.parent)
            for suffix in (STAGING_SUFFIX, _DISCARDED):
                for leftover in self._folder.glob(f".step-*{suffix}"):
                    shutil.rmtree(leftover, ignore_errors=True)
            staged.mkdir()
        return staged

    def _commit(self, step: int, state: Any) -> Path:
        staged, path = self._staging(step), self._path(step)
        with explain_write_errors(path):
            _seal(staged, step, state)
            if path.exists():
                self._step_aside(step, path)
            rename(staged, path)
            # The new checkpoint must be on the disk before any old one leaves it.
            sync_folder(self._folder)
        self._known_whole.add(path)
        self._prune()
        return path

    def _abort(self, step: int) -> None:
        shutil.rmtree(self._staging(step), ignore_errors=True)

    def _path(self, step: int) -> Path:
        if type(step) is not int or step < 0:
            raise InputError(f"step must be a whole number of at least 0, not {step!r}.")
        return self._folder / f"step-{step:08d}"

    def _newest_first(self) -> list[tuple[int, Path]]:
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise InputError(
                f"Cannot list {self._folder}: {error.strerror}. Check the path and its permissions."
            ) from error
        # The sort by step is stable, so step-N stays ahead of step-N.replaced.
        matches = filter(None, map(_CHECKPOINT_NAME.fullmatch, sorted(names)))
        found = [(int(match[1]), self._folder / match[0]) for match in matches]
        return sorted(found, key=lambda entry: -entry[0])

    def _is_whole(self, step: int, path: Path) -> bool:
        if path not in self._known_whole:
            try:
                open_checked(path, step)
            except DamageError:
                return False
            self._known_whole.add(path)
        return True

    def _step_aside(self, step: int, path: Path) -> None:
        """Free a checkpoint's name, keeping the step's best copy where `load_latest` finds it."""
        replaced = path.with_name(path.name + _REPLACED)
        if not self._is_whole(step, path):
            self._discard(path)
            return
        if replaced.exists():
            self._discard(replaced)
        rename(path, replaced)
        self._known_whole.discard(path)

    def _prune(self) -> None:
        """Keep the newest whole checkpoints. A damaged one does not take the place of one."""
        kept: set[int] = set()
        for step, path in self._newest_first():
            try:
                if step in kept or len(kept) == self._keep:
                    self._discard(path)
                elif self._is_whole(step, path):
                    kept.add(step)
                else:
                    log.warning("Removing the damaged checkpoint %s.", path)
                    self._discard(path)
            except (OSError, InputError) as error:
                # The save itself has succeeded, and the next one will try again.
                log.warning("The old checkpoint %s was left in place: %s", path, error)

    def _discard(self, path: Path) -> None:
        doomed = path.with_name(f".{path.name}{_DISCARDED}")
        rename(path, doomed)
        self._known_whole.discard(path)
        sync_folder(self._folder)
        shutil.rmtree(doomed, ignore_errors=True)


def _check_stems(tensors: Mapping[str, Mapping[str, Tensor]]) -> None:
    seen = set()
    for stem, named in tensors.items():
        if not isinstance(named, Mapping):
            raise InputError(
                f"{stem!r} must map names to tensors. Pass {{'model': model.state_dict()}}, say."
            )
        # Windows and macOS would give stems that differ only in case the same file.
        if not isinstance(stem, str) or not FILE_NAME.fullmatch(stem) or stem.lower() in seen:
            raise InputError(
                f"{stem!r} cannot name a file of the checkpoint. Use distinct names made of "
                "letters, digits, '_', '-' and '.'."
            )
        seen.add(stem.lower())
