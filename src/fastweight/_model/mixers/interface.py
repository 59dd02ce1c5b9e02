"""A trial call of a user's mixer, so that a slip is named before a run and not hours into it."""

import torch
from torch import Tensor, nn

from fastweight._errors import InputError
from fastweight._model.state import State, flatten_state, map_state

# Unlike each other and unlike any usual width, so that swapped axes show.
_BATCH, _LENGTH = 3, 5


@torch.no_grad()
def check_interface(name: str, mixer: nn.Module, d_model: int) -> None:
    with torch.random.fork_rng(devices=[]):
        fault = _find_fault(mixer.eval(), torch.randn(_BATCH, _LENGTH, d_model))
    if fault:
        raise InputError(f"The mixer {name!r} {fault}.")


def _find_fault(mixer: nn.Module, x: Tensor) -> str | None:
    if not all(isinstance(each, Tensor) for each in mixer.state_dict().values()):
        return "has extra state, which cannot be stored. Keep it in buffers"
    resets = torch.zeros(x.shape[:2], dtype=torch.bool)
    state = None
    for _ in range(2):
        before = map_state(torch.clone, state)
        try:
            result = mixer(x, state, resets)
        except Exception as error:
            error.add_note(
                "This was a trial call of the mixer, as mixer(x, state, resets) with x of shape "
                f"{list(x.shape)} and {'no' if state is None else 'its own'} state."
            )
            raise
        if not _is_same(state, before):
            return "modifies the state that it is given. Return new tensors instead"
        if not isinstance(result, tuple) or len(result) != 2:
            return "must return a pair: its output and its new state"
        y, state = result
        if not isinstance(y, Tensor) or y.shape != x.shape:
            found = list(y.shape) if isinstance(y, Tensor) else type(y).__name__
            return f"must give an output with its input's shape, {list(x.shape)}, not {found}"
        try:
            tensors = flatten_state(state)
        except TypeError:
            return "must give a state that is a tensor or a tuple of tensors, and nothing else"
        for tensor in tensors.values():
            if tensor.shape[:1] != (_BATCH,):
                return (
                    "must keep the batch on the first axis of each tensor of its state. For a "
                    f"batch of {_BATCH}, one has the shape {list(tensor.shape)}"
                )
    return None


def _is_same(state: State, other: State) -> bool:
    pairs = zip(flatten_state(state).values(), flatten_state(other).values(), strict=True)
    return all(a.shape == b.shape and a.allclose(b, 0, 0, equal_nan=True) for a, b in pairs)
