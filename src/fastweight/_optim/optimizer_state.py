"""Optimizer state as a flat mapping from NAME.SLOT to tensor, whatever the parameters' order."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastweight._errors import InputError
from fastweight._optim.named import NamedOptimizer, empty_slot
from fastweight._optim.sharding import copy_whole_into, local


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
