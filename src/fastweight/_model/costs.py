"""What a network costs, estimated before it is built."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from fastweight._ops import kernels
from fastweight._optim.precision import Precision

# Even one wider layer may not fit. Meta tensors take no memory, but seconds of imports.
_WIDEST_SPECIMEN_IN_MEMORY = 768
# Activations come and go, and leave holes in the heap. The kernels' are the most uneven in size.
FRAGMENTATION, NATIVE_FRAGMENTATION = 1.25, 1.6


class Work(NamedTuple):
    """The arithmetic of training on one token, without the output head."""

    matrix_weights: float
    """The weights in the hidden matrices, which is where a model's capacity lies."""
    other_flops: float
    """What is not a product with those matrices, counted by the time that it takes."""


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a training pass runs, which decides what it keeps for the backward pass."""

    device: torch.device
    precision: Precision

    @property
    def element(self) -> int:
        """The bytes of one activation."""
        return self.precision.bytes_per_element

    @property
    def has_kernels(self) -> bool:
        return self.device.type == "cpu" and kernels.library() is not None

    @property
    def has_fused_blocks(self) -> bool:
        return self.has_kernels and self.precision is not Precision.FP16


def specimen(build: Callable[[], nn.Module], d_model: int) -> nn.Module:
    """A layer to measure and throw away. Making it draws none of the caller's random numbers."""
    with torch.random.fork_rng(devices=[]):
        if d_model <= _WIDEST_SPECIMEN_IN_MEMORY:
            return build()
        with torch.device("meta"):
            return build()


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
