"""Hands a network's blocks to the kernels that run all of them in one call."""

from collections.abc import Iterable
from typing import Any

import torch

from fastweight._model.mixers.delta import TTTLayer
from fastweight._model.mixers.mini_batch_ttt import MiniBatchTTT
from fastweight._model.mixers.registry import find_mixer
from fastweight._model.shape import TTTShape
from fastweight._ops.decode import DeltaWeights, LayerWeights, MiniBatchWeights


@torch.no_grad()
def native_layers(shape: TTTShape, blocks: Iterable[Any]) -> list[LayerWeights] | None:
    """None if the kernel does not know one of the mixers."""
    if not all(find_mixer(name).decodes_natively for name in shape.pattern):
        return None
    # By name, so that a parameter which the kernel does not know is an error.
    return [
        LayerWeights(**dict(block.named_parameters(recurse=False)), mixer=_weights_of(block.mixer))
        for block in blocks
    ]


def _weights_of(mixer: TTTLayer | MiniBatchTTT) -> DeltaWeights | MiniBatchWeights:
    if isinstance(mixer, TTTLayer):
        return DeltaWeights(**dict(mixer.named_parameters()))
    projections = (mixer.q_proj, mixer.v_proj, mixer.g_proj, mixer.o_proj)
    query_filter, key_filter = mixer._filters(torch.float32)
    return MiniBatchWeights._make(
        [
            *(each.weight for each in projections),
            *query_filter,
            *key_filter,
            mixer.post_norm.weight,
            mixer.post_norm.bias,
            mixer.learnable_ttt_lr_weight[:, 0],
            mixer.learnable_ttt_lr_bias[:, 0],
            torch.tensor(mixer.base_lr / mixer.head_size, device="cpu"),
            *mixer._rule_weights(torch.float32),
        ]
    )
