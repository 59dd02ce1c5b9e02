"""A two-layer MLP with a squared ReLU."""

from torch import Tensor

from fastweight._ops.forms import Forms
from fastweight._ops.mlp import cpu, portable


def _on_cuda(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    from fastweight._ops.mlp import cuda

    return cuda.mlp(x, up, down)


_FORMS = Forms(portable.mlp, cpu.mlp, _on_cuda)


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return _FORMS.pick(x, up)(x, up, down)
