"""The TTT layer and its update rule for your own models, and your own layers for ours."""

import torch
from torch.utils import _pytree

from fastweight._model.mixers.delta import LayerState, TTTLayer
from fastweight._model.mixers.mini_batch_ttt import TTTMLP, MiniBatchState, TTTLinear
from fastweight._model.mixers.registry import register_mixer
from fastweight._ops.delta_rule import gated_delta_rule

__all__ = [
    "TTTMLP",
    "LayerState",
    "MiniBatchState",
    "TTTLayer",
    "TTTLinear",
    "gated_delta_rule",
    "register_mixer",
]

# Without these, an exported program that takes or returns a state can be neither saved nor loaded.
_pytree._register_namedtuple(LayerState, serialized_type_name="fastweight.nn.LayerState")
_pytree._register_namedtuple(MiniBatchState, serialized_type_name="fastweight.nn.MiniBatchState")
torch.serialization.add_safe_globals([LayerState, MiniBatchState])
# States that users have saved with `torch.save` may go by this name.
torch.serialization.add_safe_globals([(LayerState, "fastweight._model.ttt.LayerState")])
