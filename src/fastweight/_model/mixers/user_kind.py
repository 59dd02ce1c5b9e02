"""A mixer of which only the factory is known. The rest is found by looking at what it builds."""

import inspect

import torch
from torch import Tensor, nn

from fastweight._errors import InputError
from fastweight._model.costs import Execution, Work
from fastweight._model.mixers.kinds import (
    FLOPS_BESIDE_MATRICES,
    Factory,
    MixerKind,
    bytes_kept_by_pytorch,
)
from fastweight._model.shape import TTTShape, default_heads
from fastweight._model.specimen import WIDEST_IN_MEMORY
from fastweight._model.state import State, flatten_state, map_state
from fastweight._order.windows import derive_seed

# A thinner matrix is a set of gates or filter taps, which orthogonalising would only distort.
_THINNEST_MATRIX = 8
# Of a trial call. Unlike each other and unlike any usual width, so that swapped axes show.
_BATCH, _LENGTH = 3, 5


class MixerInterfaceError(InputError):
    """A mixer that the trainer could not call, train or store."""


class UserKind(MixerKind):
    def __init__(self, name: str, factory: Factory) -> None:
        super().__init__(name)
        self.factory = factory
        self._heads = inspect.signature(factory).parameters.get("heads")
        self.takes_heads = self._heads is not None

    def build(self, shape: TTTShape, layer: int = 0) -> nn.Module:
        keywords = {}
        if self._heads and (shape.heads or self._heads.default is inspect.Parameter.empty):
            keywords["heads"] = shape.heads or default_heads(shape.d_model)
        # Not every factory works on the meta device, so a layer that is cheap is made for real.
        device = torch.get_default_device()
        is_moved = device.type == "meta" and shape.d_model <= WIDEST_IN_MEMORY
        try:
            # Stored models rely on getting its frozen weights again, so they must not depend on
            # how many numbers the rest of the network draws.
            with torch.random.fork_rng(devices=[]), torch.device("cpu" if is_moved else device):
                seed = derive_seed("mixer", torch.initial_seed(), layer)
                torch.default_generator.manual_seed(seed)
                mixer = self.factory(shape.d_model, **keywords)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            heads = f" with {keywords['heads']} heads" if keywords else ""
            raise InputError(
                f"The mixer {self.name!r} could not be built at width {shape.d_model}{heads} "
                f"({type(error).__name__}: {error}). Correct it, or give a --d-model and --heads "
                "that suit it."
            ) from error
        if not isinstance(mixer, nn.Module):
            raise InputError(
                f"The factory of the mixer {self.name!r} must return a torch.nn.Module, not a "
                f"value of type {type(mixer).__name__}."
            )
        return mixer.to(device) if is_moved else mixer

    def try_out(self, shape: TTTShape) -> None:
        _check_interface(self.name, self.build(shape), self.build(shape), shape.d_model)

    def shares_weights(self, shape: TTTShape) -> bool:
        first, second = self.build(shape), self.build(shape)
        modules = {*first.modules()} & {*second.modules()}
        parameters = {*first.parameters()} & {*second.parameters()}
        return bool(parameters) or any(list(each.buffers()) for each in modules)

    def _specimen(self, shape: TTTShape) -> nn.Module:
        mixer = super()._specimen(shape)
        if not any(each.is_meta for each in (*mixer.parameters(), *mixer.buffers())):
            _check_interface(self.name, mixer, self.build(shape), shape.d_model)
        return mixer

    def matrices(self, mixer: nn.Module) -> list[str]:
        tables = {id(each.weight) for each in mixer.modules() if isinstance(each, nn.Embedding)}
        return [
            name
            for name, each in mixer.named_parameters()
            if each.ndim == 2 and min(each.shape) >= _THINNEST_MATRIX and id(each) not in tables
        ]

    def work(self, shape: TTTShape) -> Work:
        mixer = self._specimen(shape)
        weights = sum(mixer.get_parameter(name).numel() for name in self.matrices(mixer))
        return Work(weights, FLOPS_BESIDE_MATRICES * shape.d_model)

    def kept_bytes(self, shape: TTTShape, execution: Execution) -> float:
        return bytes_kept_by_pytorch(execution) * shape.d_model


@torch.no_grad()
def _check_interface(name: str, mixer: nn.Module, twin: nn.Module, d_model: int) -> None:
    """Name a slip before a run and not hours into it. `twin` is built from the same seed."""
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
