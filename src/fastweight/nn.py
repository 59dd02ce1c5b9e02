"""The TTT layer and its update rule, for use in your own models."""

from fastweight._model.ttt import LayerState, TTTLayer
from fastweight._ops.delta_rule import gated_delta_rule

__all__ = ["LayerState", "TTTLayer", "gated_delta_rule"]
