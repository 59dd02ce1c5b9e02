"""A two-layer MLP with a squared ReLU."""

from torch import Tensor

from fastweight._ops import native
from fastweight._ops.mlp import portable


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (native if native.handles(x, up) else portable).mlp(x, up, down)
