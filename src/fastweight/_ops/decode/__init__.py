"""The whole TTT network for one token, in a single call of the CPU kernels."""

from fastweight._ops.decode.cpu import AddedInput, LayerWeights, TokenStep
from fastweight._ops.decode.mixer_weights import DeltaWeights, MiniBatchWeights

__all__ = ["AddedInput", "DeltaWeights", "LayerWeights", "MiniBatchWeights", "TokenStep"]
