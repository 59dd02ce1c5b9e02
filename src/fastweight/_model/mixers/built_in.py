"""The mixers that come with fastweight, and so can go into an exported model."""

import functools
from collections.abc import Callable

from torch import nn

from fastweight._model.mixers.attention import Attention
from fastweight._model.mixers.delta import TTTLayer
from fastweight._model.mixers.mini_batch_ttt import TTTMLP, TTTLinear
from fastweight._model.shape import TTTShape, dividing_heads


def _delta(shape: TTTShape) -> nn.Module:
    return TTTLayer(shape.d_model, shape.heads)


def _attention(shape: TTTShape) -> nn.Module:
    if shape.attention_window is None:
        raise ValueError("attention needs an attention_window")
    return Attention(shape.d_model, shape.heads, shape.attention_window)


def _mini_batch(kind: type[TTTLinear | TTTMLP], shape: TTTShape) -> nn.Module:
    """As the paper trains them. Stored models rely on these settings, defaults included."""
    heads = shape.heads or dividing_heads(shape.d_model)
    return kind(shape.d_model, heads, use_gate=True, share_qk=True)


BUILT_IN: dict[str, Callable[[TTTShape], nn.Module]] = {
    "delta": _delta,
    "attention": _attention,
    "ttt-linear": functools.partial(_mini_batch, TTTLinear),
    "ttt-mlp": functools.partial(_mini_batch, TTTMLP),
}
