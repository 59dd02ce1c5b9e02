"""What is known about each kind of mixer: how to build it, how to train it, and its cost."""

import abc
import inspect
from collections.abc import Callable

import torch
from torch import nn

from fastweight._errors import InputError
from fastweight._model.costs import Execution, Work, specimen
from fastweight._model.mixers.attention import head_layout
from fastweight._model.mixers.built_in import BUILT_IN
from fastweight._model.mixers.interface import check_interface
from fastweight._model.shape import TTTShape
from fastweight._ops.delta_mixer import HEAD_SIZE
from fastweight._order.windows import derive_seed

Factory = Callable[..., nn.Module]

# A thinner matrix is a set of gates or filter taps, which orthogonalising would only distort.
_THINNEST_MATRIX = 8


class MixerKind(abc.ABC):
    """Only `build` has no default. The others suit a mixer of which nothing more is known."""

    takes_heads = True

    def __init__(self, name: str) -> None:
        self.name = name

    @abc.abstractmethod
    def build(self, shape: TTTShape, layer: int = 0) -> nn.Module: ...

    def specimen(self, shape: TTTShape) -> nn.Module:
        return specimen(lambda: self.build(shape), shape.d_model)

    def matrices(self, mixer: nn.Module) -> list[str]:
        """The names of the mixer's hidden linear maps."""
        tables = {id(each.weight) for each in mixer.modules() if isinstance(each, nn.Embedding)}
        return [
            name
            for name, each in mixer.named_parameters()
            if each.ndim == 2 and min(each.shape) >= _THINNEST_MATRIX and id(each) not in tables
        ]

    def work(self, shape: TTTShape) -> Work:
        mixer = self.specimen(shape)
        weights = sum(mixer.get_parameter(name).numel() for name in self.matrices(mixer))
        return Work(weights, 4500 * shape.d_model)

    def kept_bytes(self, shape: TTTShape, execution: Execution) -> float:
        """For each token, until the backward pass. This is what `delta` keeps in plain PyTorch."""
        return (166 + 2 * execution.element) * shape.d_model


class _BuiltInKind(MixerKind):
    def build(self, shape: TTTShape, layer: int = 0) -> nn.Module:
        return BUILT_IN[self.name](shape)

    def matrices(self, mixer: nn.Module) -> list[str]:
        return ["project", "out"]


class DeltaKind(_BuiltInKind):
    def work(self, shape: TTTShape) -> Work:
        return Work(5 * shape.d_model * self._width(shape), 4500 * self._width(shape))

    def kept_bytes(self, shape: TTTShape, execution: Execution) -> float:
        element = execution.element
        per_channel = 8 + 5 * element if execution.has_fused_blocks else 166 + 2 * element
        return per_channel * self._width(shape)

    def _width(self, shape: TTTShape) -> int:
        return shape.heads * HEAD_SIZE if shape.heads else shape.d_model


class AttentionKind(_BuiltInKind):
    def work(self, shape: TTTShape) -> Work:
        width = self._width(shape)
        return Work(5 * shape.d_model * width, (4500 + 12 * (shape.attention_window or 0)) * width)

    def kept_bytes(self, shape: TTTShape, execution: Execution) -> float:
        mask = execution.element * (shape.attention_window or 0)
        return (24 + 9 * execution.element) * self._width(shape) + mask

    def _width(self, shape: TTTShape) -> int:
        heads, size = head_layout(shape.d_model, shape.heads)
        return heads * size


class UserKind(MixerKind):
    def __init__(self, name: str, factory: Factory) -> None:
        super().__init__(name)
        self.factory = factory
        self._heads = inspect.signature(factory).parameters.get("heads")
        self.takes_heads = self._heads is not None

    def build(self, shape: TTTShape, layer: int = 0) -> nn.Module:
        keywords = {}
        if self._heads and (shape.heads or self._heads.default is inspect.Parameter.empty):
            keywords["heads"] = shape.heads or max(1, shape.d_model // HEAD_SIZE)
        try:
            # Stored models rely on getting its frozen weights again, so they must not depend on
            # how many numbers the rest of the network draws.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(
                    derive_seed("mixer", torch.initial_seed(), layer)
                )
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
        return mixer

    def specimen(self, shape: TTTShape) -> nn.Module:
        mixer = super().specimen(shape)
        if not any(each.is_meta for each in (*mixer.parameters(), *mixer.buffers())):
            check_interface(self.name, mixer, shape.d_model)
        return mixer
