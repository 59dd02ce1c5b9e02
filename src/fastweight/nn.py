"""The TTT layer and its update rule for your own models, and your own layers for ours."""

from fastweight._model.mixers.delta import LayerState, TTTLayer
from fastweight._model.mixers.registry import register_mixer
from fastweight._ops.delta_rule import gated_delta_rule

__all__ = ["LayerState", "TTTLayer", "gated_delta_rule", "register_mixer"]
