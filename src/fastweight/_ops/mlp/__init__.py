"""A two-layer MLP with a squared ReLU."""

from torch import Tensor

from fastweight._ops.forms import Forms
from fastweight._ops.mlp import cpu, portable

_FORMS = Forms(portable.mlp, cpu.mlp)


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return _FORMS.pick(x, up)(x, up, down)
