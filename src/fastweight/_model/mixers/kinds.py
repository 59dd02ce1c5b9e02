"""What is known about a kind of mixer: how to build it, how to train it, and its cost."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING

from fastweight._model.costs import Execution, Work
from fastweight._model.shape import TTTShape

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
