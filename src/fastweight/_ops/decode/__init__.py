"""The whole TTT network for one token, in a single call of the CPU kernels."""

from fastweight._ops.decode.cpu import LayerWeights, TokenStep

__all__ = ["LayerWeights", "TokenStep"]
