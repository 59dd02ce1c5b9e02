"""The mixers that come with fastweight, and so can go into an exported model."""

from collections.abc import Callable

from torch import nn

from fastweight._model.mixers.attention import Attention
from fastweight._model.mixers.delta import TTTLayer
from fastweight._model.shape import TTTShape


def _delta(shape: TTTShape) -> nn.Module:
    return TTTLayer(shape.d_model, shape.heads)


def _attention(shape: TTTShape) -> nn.Module:
    if shape.attention_window is None:
        raise ValueError("attention needs an attention_window")
    return Attention(shape.d_model, shape.heads, shape.attention_window)


BUILT_IN: dict[str, Callable[[TTTShape], nn.Module]] = {"delta": _delta, "attention": _attention}
