"""Named optimizer state in one safetensors file, with a version and a checksum per tensor."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.optim import Optimizer

from fastweight._errors import InputError
from fastweight._files import write_atomic
from fastweight._optim.checks import check_state
from fastweight._optim.optimizer_state import optimizer_tensors, restore_optimizer
from fastweight._optim.sharding import is_sharded, whole

# One metadata entry holds it all: safetensors would write several in a random order.
METADATA_KEY = "fastweight"
HEADER = {"format": "fastweight-optimizer", "version": 1, "crc32": {}}


def save_optimizer(optimizer: Optimizer, path: str | os.PathLike[str]) -> None:
    """Write the state atomically. Under FSDP2 every rank must call this, and rank 0 writes."""
    live = optimizer_tensors(optimizer)
    if any(map(is_sharded, live.values())) and torch.distributed.get_rank() != 0:
        for tensor in live.values():
            whole(tensor)
        return
    tensors = {key: whole(tensor).cpu().contiguous() for key, tensor in live.items()}
    header = {**HEADER, "crc32": {key: _checksum(tensor) for key, tensor in tensors.items()}}
    metadata = {METADATA_KEY: json.dumps(header, sort_keys=True)}
    write_atomic(Path(path), safetensors.torch.save(tensors, metadata))


def load_optimizer(optimizer: Optimizer, path: str | os.PathLike[str], strict: bool = True) -> int:
    """Read what `save_optimizer` wrote, as `restore_optimizer` does, and return its count."""
    try:
        with safetensors.safe_open(os.fspath(path), framework="pt") as file:
            return restore_optimizer(optimizer, _CheckedTensors(file), strict)
    except InputError as error:
        raise InputError(f"Cannot load {path}. {error}") from error
    except (OSError, safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise InputError(
            f"Cannot load {path}: {error}. Check the path, or restore the file from a copy."
        ) from error


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


class _CheckedTensors(Mapping[str, Tensor]):
    """Reads a tensor when it is asked for. safetensors alone would not notice a flipped bit."""

    def __init__(self, file: Any) -> None:
        header = json.loads((file.metadata() or {}).get(METADATA_KEY, "null"))
        check_state(header, HEADER)
        self._file = file
        self._checksums: dict[str, int] = header["crc32"]
        if not isinstance(self._checksums, dict) or self._checksums.keys() != set(file.keys()):
            raise InputError("Its list of tensors is damaged. Restore the file from a copy.")

    def __getitem__(self, key: str) -> Tensor:
        expected = self._checksums[key]
        tensor = self._file.get_tensor(key)
        if _checksum(tensor) != expected:
            raise InputError(f"{key} is damaged. Restore the file from a copy.")
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._checksums)

    def __len__(self) -> int:
        return len(self._checksums)
