"""The files of one checkpoint: sealing them with checksums, and opening them again."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fastweight._errors import InputError
from fastweight._files import file_sha256, write_atomic
from fastweight._storage.tensor_files import LazyTensors
from fastweight._versioned_files import encode_json, read_versioned

FORMAT = "fastweight-checkpoint"
VERSION = 1
STATE_FILE = "state.json"
CHECKSUM_FILE = "checksums.sha256"
TENSOR_SUFFIX = ".safetensors"

# Safe on every file system, and never one of the hidden files that file managers leave about.
FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_CHECKSUM_LINE = re.compile(rf"([0-9a-f]{{64}})  ({FILE_NAME.pattern})\n")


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


def encode_state(step: int, state: Any) -> bytes:
    try:
        return encode_json({"format": FORMAT, "version": VERSION, "step": step, "state": state})
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The checkpoint's state is not JSON ({error}). Use only dicts, lists, text, finite "
            "numbers, booleans and None."
        ) from error


def seal(folder: Path, step: int, state: Any) -> None:
    """Add the state and the checksums to a folder of tensor files."""
    write_atomic(folder / STATE_FILE, encode_state(step, state))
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
