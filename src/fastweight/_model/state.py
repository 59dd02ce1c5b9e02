"""What a network or a mixer remembers of the text so far."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

State = Any
"""A tensor with the batch as its first axis, None, or a tuple, list or dict of states.

A state is never modified, so any number of continuations can share one.
"""


def map_state(function: Callable[..., Tensor], state: State, *others: State) -> State:
    """Apply `function` to each tensor of `state`, together with those in its place in `others`."""
    return _map_named(lambda name, *tensors: function(*tensors), "", state, *others)


def join_states(states: Sequence[State]) -> State:
    return map_state(lambda *rows: torch.cat(rows), *states)


def flatten_state(state: State) -> dict[str, Tensor]:
    """The tensors by their paths, such as `0.history`. Saved memories hold these names."""
    tensors: dict[str, Tensor] = {}
    _map_named(tensors.setdefault, "", state)
    return tensors


def unflatten_state(tensors: Mapping[str, Tensor], like: State) -> State:
    return _map_named(lambda name, _: tensors[name], "", like)


def _map_named(function: Callable[..., Tensor], name: str, state: State, *others: State) -> State:
    if state is None:
        return None
    if isinstance(state, Tensor):
        return function(name, state, *others)

    def part(key: int | str, label: object) -> State:
        path = f"{name}.{label}" if name else str(label)
        return _map_named(function, path, state[key], *(other[key] for other in others))

    if isinstance(state, dict):
        return {key: part(key, key) for key in state}
    if not isinstance(state, tuple | list):
        raise TypeError(f"A state holds tensors, not a value of type {type(state).__name__}.")
    if fields := getattr(state, "_fields", None):
        return type(state)(*map(part, range(len(state)), fields))
    return type(state)(part(index, index) for index in range(len(state)))
