"""Optimizer state by NAME.SLOT, whatever the parameters' order: as tensors, and in one file."""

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
from fastweight._optim.adamw import NamedOptimizer, empty_slot
from fastweight._optim.checks import check_state
from fastweight._optim.sharding import copy_whole_into, is_sharded, local, whole

# One metadata entry holds it all: safetensors would write several in a random order.
METADATA_KEY = "fastweight"
HEADER = {"format": "fastweight-optimizer", "version": 1, "crc32": {}}


def optimizer_tensors(optimizer: Optimizer) -> dict[str, Tensor]:
    """The live state, not a copy: zeros before the first step, and DTensors as they are."""
    named = _named(optimizer)
    return {
        f"{name}.{slot}": tensor
        for name, parameter, group in named._entries()
        for slot, tensor in named._state_of(parameter, group).items()
    }


@torch.no_grad()
def restore_optimizer(
    optimizer: Optimizer, tensors: Mapping[str, Tensor], strict: bool = True
) -> int:
    """Load whole tensors into the optimizer, and return how many parameters they restored.

    Nothing changes unless everything fits. Without `strict`, parameters that `tensors` does not
    mention get zero moments, and tensors that belong to no parameter are ignored. Each tensor is
    read once, and only this rank's part of it is kept; no collective is involved.
    """
    named = _named(optimizer)
    stored = set(tensors)  # `in` would make a lazy mapping read the tensor.
    keys = {
        name: {f"{name}.{slot}" for slot in named._slots(group)}
        for name, _, group in named._entries()
    }
    restored = {name for name in keys if strict or keys[name] & stored}
    _check_keys({key for name in restored for key in keys[name]}, stored, strict)

    staged: dict[Tensor, dict[str, Tensor]] = {}
    for name, parameter, group in named._entries():
        staged[parameter] = {slot: empty_slot(slot, parameter) for slot in named._slots(group)}
        if name in restored:
            for slot, target in staged[parameter].items():
                _fill(target, tensors[f"{name}.{slot}"], name, slot)

    for parameter, state in staged.items():
        if live := named.state[parameter]:  # Whoever holds the live tensors must see the change.
            for slot, tensor in state.items():
                local(live[slot]).copy_(local(tensor))
        else:
            live.update(state)
    return len(restored)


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


def _named(optimizer: Optimizer) -> NamedOptimizer:
    if not isinstance(optimizer, NamedOptimizer):
        kind = type(optimizer)
        raise InputError(
            f"{kind.__module__}.{kind.__name__} does not keep its state by parameter name. "
            "Use AdamW or Muon from fastweight.optim."
        )
    return optimizer


def _check_keys(wanted: set[str], stored: set[str], strict: bool) -> None:
    faults = []
    if missing := wanted - stored:
        faults.append(f"lacks {_some(missing)}")
    if strict and (extra := stored - wanted):
        faults.append(f"has {_some(extra)} that this optimizer does not")
    if faults:
        cure = (
            "Use the model and optimizer that it was saved from, or strict=False to load what fits."
            if strict
            else "Restore it from a copy."
        )
        raise InputError(f"The optimizer state {' and '.join(faults)}. {cure}")


def _some(keys: set[str]) -> str:
    first = ", ".join(sorted(keys)[:3])
    return first if len(keys) <= 3 else f"{first} and {len(keys) - 3} more"


def _fill(target: Tensor, tensor: Tensor, name: str, slot: str) -> None:
    if tensor.shape != target.shape:
        raise InputError(
            f"{name}.{slot} was saved with shape {list(tensor.shape)}, but must have shape "
            f"{list(target.shape)}. Use the model that the optimizer state was saved from."
        )
    # The whole tensor is checked, not this rank's part, so that all ranks agree.
    tensor = tensor.to(target.dtype)
    if not tensor.isfinite().all() or (slot in ("step", "exp_avg_sq") and (tensor < 0).any()):
        raise InputError(
            f"{name}.{slot} holds impossible values. Restore the optimizer state from a copy."
        )
    copy_whole_into(target, tensor)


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
