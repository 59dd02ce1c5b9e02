"""The whole TTT network for one token, in a single call of the CPU kernels."""

from fastweight._ops.decode.cpu import AddedInput, LayerWeights, TokenStep

__all__ = ["AddedInput", "LayerWeights", "TokenStep"]
