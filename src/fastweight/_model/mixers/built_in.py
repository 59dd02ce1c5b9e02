"""The mixers that come with fastweight, and so can go into an exported model."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from fastweight._model.initialisation import random_matrix, start_as_lookup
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


@torch.no_grad()
def _mini_batch(kind: type[TTTLinear | TTTMLP], shape: TTTShape) -> nn.Module:
    """As the paper trains them. Stored models rely on these settings, defaults included."""
    heads = shape.heads or dividing_heads(shape.d_model)
    mixer = kind(shape.d_model, heads, use_gate=True, share_qk=True)
    # The paper's first weights suit far wider models. These start as those of `delta` do.
    for projection in (mixer.q_proj, mixer.v_proj, mixer.g_proj):
        projection.weight = random_matrix(shape.d_model, shape.d_model)
    mixer.o_proj.weight.zero_()
    (query_taps, query_bias), (key_taps, key_bias) = mixer._filters(mixer.W1.dtype)
    start_as_lookup(query_taps, key_taps)
    query_bias.zero_()
    key_bias.zero_()
    # Under the inner norm, small weights take large steps, which would drown them at once.
    for matrix in mixer._inner_parameters()[::2]:
        matrix.normal_(std=mixer.head_size**-0.5)
    return mixer


BUILT_IN: dict[str, Callable[[TTTShape], nn.Module]] = {
    "delta": _delta,
    "attention": _attention,
    "ttt-linear": functools.partial(_mini_batch, TTTLinear),
    "ttt-mlp": functools.partial(_mini_batch, TTTMLP),
}
