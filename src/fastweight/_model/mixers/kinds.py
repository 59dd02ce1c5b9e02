"""What is known about each kind of mixer: how to build it, how to train it, and its cost."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING

from fastweight._model.costs import Execution, Work
from fastweight._model.shape import USUAL_HEAD_SIZE, TTTShape, dividing_heads

if TYPE_CHECKING:
    from torch import nn

Factory = Callable[..., "nn.Module"]

# For each token and channel, as fitted to measurements of `delta`. They stand in for other mixers.
FLOPS_BESIDE_MATRICES = 4500


def bytes_kept_by_pytorch(execution: Execution) -> int:
    return 166 + 2 * execution.element


class MixerKind(abc.ABC):
    takes_heads = True
    is_exportable = False
    """Whether an exported model can carry its code."""
    decodes_natively = False
    shortest_window = 1
    """The recipe trains it on windows of at least this many tokens."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abc.abstractmethod
    def build(self, shape: TTTShape, layer: int = 0) -> "nn.Module": ...

    @abc.abstractmethod
    def matrices(self, mixer: "nn.Module") -> list[str]:
        """The names of the mixer's hidden linear maps."""

    @abc.abstractmethod
    def work(self, shape: TTTShape) -> Work: ...

    @abc.abstractmethod
    def kept_bytes(self, shape: TTTShape, execution: Execution) -> float:
        """For each token, until the backward pass."""

    def try_out(self, shape: TTTShape) -> None:  # noqa: B027 (the tests try the built-in ones)
        """Refuse a mixer that could not be trained and stored. This takes a real layer's memory."""

    def width_step(self, heads: int | None) -> int:
        """The widths that it can have are the multiples of this."""
        return 1

    def shares_weights(self, shape: TTTShape) -> bool:
        """Whether its layers have tensors or modules in common."""
        return False

    def count_parameters(self, shape: TTTShape) -> int:
        return sum(each.numel() for each in self._specimen(shape).parameters())

    def _specimen(self, shape: TTTShape) -> "nn.Module":
        from fastweight._model.specimen import specimen

        return specimen(lambda: self.build(shape), shape.d_model)


class _BuiltInKind(MixerKind):
    is_exportable = True

    def build(self, shape: TTTShape, layer: int = 0) -> "nn.Module":
        from fastweight._model.mixers.built_in import BUILT_IN

        return BUILT_IN[self.name](shape)

    def matrices(self, mixer: "nn.Module") -> list[str]:
        return ["project", "out"]


class DeltaKind(_BuiltInKind):
    decodes_natively = True

    def work(self, shape: TTTShape) -> Work:
        width = self._width(shape)
        return Work(5 * shape.d_model * width, FLOPS_BESIDE_MATRICES * width)

    def kept_bytes(self, shape: TTTShape, execution: Execution) -> float:
        if execution.has_triton:
            return (2 + 11 * execution.element) * self._width(shape)
        if execution.has_fused_blocks:
            return (8 + 5 * execution.element) * self._width(shape)
        return bytes_kept_by_pytorch(execution) * self._width(shape)

    def _width(self, shape: TTTShape) -> int:
        return shape.heads * USUAL_HEAD_SIZE if shape.heads else shape.d_model


class AttentionKind(_BuiltInKind):
    def work(self, shape: TTTShape) -> Work:
        width = self._width(shape)
        per_channel = FLOPS_BESIDE_MATRICES + 12 * (shape.attention_window or 0)
        return Work(5 * shape.d_model * width, per_channel * width)

    def kept_bytes(self, shape: TTTShape, execution: Execution) -> float:
        if execution.has_triton:
            return (12 + 8 * execution.element) * self._width(shape)
        mask = execution.element * (shape.attention_window or 0)
        return (24 + 9 * execution.element) * self._width(shape) + mask

    def _width(self, shape: TTTShape) -> int:
        return max(shape.d_model, 2 * (shape.heads or 1))


class MiniBatchKind(_BuiltInKind):
    """TTT-Linear and TTT-MLP. The constants of their costs are fitted to measurements."""

    decodes_natively = True
    # They cannot forget, so training must show them how the fast weights drift in a long text.
    shortest_window = 512

    def __init__(self, name: str, inner_size: int) -> None:
        """`inner_size` is that of the inner model, as a multiple of TTT-Linear's."""
        super().__init__(name)
        self._inner_size = inner_size

    def matrices(self, mixer: "nn.Module") -> list[str]:
        return [f"{name}_proj.weight" for name in "qvgo"]

    def width_step(self, heads: int | None) -> int:
        return 2 * (heads or 1)

    def work(self, shape: TTTShape) -> Work:
        per_channel = 5300 + 40 * self._fast_weights_per_channel(shape)
        return Work(4 * shape.d_model**2, per_channel * shape.d_model)

    def kept_bytes(self, shape: TTTShape, execution: Execution) -> float:
        activations, for_a_fast_weight = (32, 0.07) if execution.has_kernels else (100, 0.15)
        checkpoints = for_a_fast_weight * self._fast_weights_per_channel(shape)
        return (activations + checkpoints) * shape.d_model

    def _fast_weights_per_channel(self, shape: TTTShape) -> int:
        return self._inner_size * shape.d_model // (shape.heads or dividing_heads(shape.d_model))
