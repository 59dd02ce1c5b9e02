"""The output head and its loss, a few rows at a time, so that the full logits never exist."""

import functools
from collections.abc import Callable

from torch import Tensor

from fastweight._ops.forms import Forms
from fastweight._ops.head import cpu, portable
from fastweight._ops.head.portable import IGNORED, logit_rows
from fastweight._ops.linear import matmul

__all__ = ["IGNORED", "head_loss", "logit_rows", "token_losses"]

_Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def _forms(chunked: Callable[..., Tensor], on_cpu: _Loss) -> Forms[_Loss]:
    def on_cuda(*inputs: Tensor) -> Tensor:
        from fastweight._ops.head import cuda

        return chunked(*inputs, cuda.LOSS)

    plain = portable.ChunkedLoss(matmul, portable.cross_entropy)
    return Forms(functools.partial(chunked, form=plain), on_cpu, on_cuda)


_SUM = _forms(portable.head_loss, cpu.head_loss)
_EACH = _forms(portable.token_losses, cpu.token_losses)


def head_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The summed cross-entropy of `hidden` [..., d] against `targets` [...]."""
    return _SUM.pick(hidden, head)(hidden, head, targets)


def token_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Each target's cross-entropy, in the shape of `targets` and without a gradient."""
    return _EACH.pick(hidden, head)(hidden, head, targets)
