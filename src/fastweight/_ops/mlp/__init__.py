"""A two-layer MLP with a squared ReLU."""

from collections.abc import Callable

from torch import Tensor

from fastweight._ops.forms import Forms
from fastweight._ops.mlp import cpu, portable
from fastweight._ops.triton_support import checked_on_first_use


def _on_cuda(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    from fastweight._ops.mlp import cuda

    return cuda.mlp(x, up, down)


def _example(random: Callable[..., Tensor]) -> list[Tensor]:
    return [random(70, 16), random(64, 16), random(16, 64)]


_FORMS = Forms(
    portable.mlp, cpu.mlp, checked_on_first_use("The MLP", _on_cuda, portable.mlp, _example)
)


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return _FORMS.pick(x, up)(x, up, down)
