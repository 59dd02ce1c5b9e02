"""A trial call of a user's mixer, so that a slip is named before a run and not hours into it."""

import torch
from torch import Tensor, nn

from fastweight._errors import InputError
from fastweight._model.state import State, flatten_state, map_state

# Unlike each other and unlike any usual width, so that swapped axes show.
_BATCH, _LENGTH = 3, 5


class MixerInterfaceError(InputError):
    """A mixer that the trainer could not call, train or store."""


@torch.no_grad()
def check_interface(name: str, mixer: nn.Module, twin: nn.Module, d_model: int) -> None:
    """`twin` is the same mixer, built again from the same seed."""
    with torch.random.fork_rng(devices=[]):
        x = torch.randn(_BATCH, _LENGTH, d_model)
        fault = (
            _fault_of_tensors(mixer)
            or _fault_of_rebuilding(mixer, twin)
            or _fault_of_calling(mixer.eval(), x)
            or _fault_of_calling(mixer.train(), x)
            or _fault_of_changes(mixer, twin)
        )
    if fault:
        raise MixerInterfaceError(f"The mixer {name!r} {fault}.")


def _fault_of_tensors(mixer: nn.Module) -> str | None:
    if not all(isinstance(each, Tensor) for each in mixer.state_dict().values()):
        return "has extra state, which cannot be stored. Keep it in buffers"
    for name, parameter in mixer.named_parameters():
        if nn.parameter.is_lazy(parameter):
            return f"has a lazy parameter, {name}. Give the layer its sizes"
        if parameter.requires_grad and parameter.is_complex():
            return (
                f"has a complex parameter, {name}, which the optimizers cannot train. Keep it as "
                "real pairs, and call torch.view_as_complex in forward"
            )
    for name, tensor in mixer.state_dict().items():
        if any(size > 1 and not tensor.stride(axis) for axis, size in enumerate(tensor.shape)):
            return f"has an expanded view as {name}, which cannot be loaded into. Clone it"
    return None


def _fault_of_rebuilding(mixer: nn.Module, twin: nn.Module) -> str | None:
    if mixer is twin:
        return "is the same module at each call of its factory. Build a new one for each layer"
    first, second = _unstored(mixer), _unstored(twin)
    for name, tensor in first.items():
        if not _is_same(tensor, second[name]):
            return (
                f"builds other values for {name} each time. That tensor is not stored, so the "
                "model could not be loaded. Draw it with torch, or make it a persistent buffer"
            )
    return None


def _unstored(mixer: nn.Module) -> dict[str, Tensor]:
    persistent = mixer.state_dict()
    frozen = {name: each for name, each in mixer.named_parameters() if not each.requires_grad}
    return frozen | {name: each for name, each in mixer.named_buffers() if name not in persistent}


def _fault_of_changes(called: nn.Module, fresh: nn.Module) -> str | None:
    for name, before in fresh.named_parameters():
        if not (before.requires_grad or _is_same(before, called.get_parameter(name))):
            return f"changes the frozen parameter {name}, which is not stored. Make it a buffer"
    shapes = {name: each.shape for name, each in fresh.state_dict().items()}
    for name, tensor in called.state_dict().items():
        if tensor.shape != shapes.get(name):
            return (
                f"resizes {name} when it is called, so the model could not be loaded. Register a "
                "cache with persistent=False"
            )
    return None


def _fault_of_calling(mixer: nn.Module, x: Tensor) -> str | None:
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
        if y.dtype not in (x.dtype, torch.bfloat16, torch.float16):
            return f"must give an output of its input's type, not {y.dtype}"
        try:
            tensors = flatten_state(state)
        except TypeError:
            return "must give a state that holds only tensors, such as a tuple of tensors"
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
