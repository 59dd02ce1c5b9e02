"""The TTT layer and its update rule for your own models, and your own layers for ours."""

import torch
from torch.utils import _pytree

from fastweight._model.mixers.delta import LayerState, TTTLayer
from fastweight._model.mixers.mini_batch_ttt import TTTMLP, MiniBatchState, TTTLinear
from fastweight._model.mixers.registry import register_mixer
from fastweight._moved import FORMER_STATE_NAMES, publish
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
publish(__name__, map(globals().get, __all__))

for _state in (LayerState, MiniBatchState):
    _name = f"{__name__}.{_state.__name__}"
    # Without this, an exported program that takes or returns a state cannot be saved or loaded.
    _pytree._register_namedtuple(_state, serialized_type_name=_name)
    _former = [each for each in FORMER_STATE_NAMES if each.endswith(f".{_state.__name__}")]
    torch.serialization.add_safe_globals([(_state, each) for each in (_name, *_former)])
