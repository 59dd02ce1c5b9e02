"""The mixers that come with fastweight.

A layer's own file is imported only to build it, because settings are checked before torch loads.
"""

from typing import TYPE_CHECKING

from fastweight._model.costs import Execution, Work
from fastweight._model.mixers.kinds import FLOPS_BESIDE_MATRICES, MixerKind, bytes_kept_by_pytorch
from fastweight._model.shape import USUAL_HEAD_SIZE, TTTShape, default_heads, dividing_heads

if TYPE_CHECKING:
    from torch import nn


class _BuiltInKind(MixerKind):
    is_exportable = True

    def matrices(self, mixer: "nn.Module") -> list[str]:
        return ["project", "out"]


class _DeltaKind(_BuiltInKind):
    decodes_natively = True

    def build(self, shape: TTTShape, layer: int = 0) -> "nn.Module":
        from fastweight._model.mixers.delta import TTTLayer

        return TTTLayer(shape.d_model, shape.heads)

    def work(self, shape: TTTShape) -> Work:
        width = self._width(shape)
        return Work(5 * shape.d_model * width, FLOPS_BESIDE_MATRICES * width)

    def kept_bytes(self, shape: TTTShape, execution: Execution) -> float:
        if execution.has_triton:
            return (2 + 11 * execution.element) * self._width(shape)
        if execution.has_fused_blocks:
            return (8 + 5 * execution.element) * self._width(shape)
        return bytes_kept_by_pytorch(execution) * self._width(shape)

    def _width(self, shape: TTTShape) -> int:
        return shape.heads * USUAL_HEAD_SIZE if shape.heads else shape.d_model


class _AttentionKind(_BuiltInKind):
    def build(self, shape: TTTShape, layer: int = 0) -> "nn.Module":
        from fastweight._model.mixers.attention import Attention

        if shape.attention_window is None:
            raise ValueError("attention needs an attention_window")
        return Attention(shape.d_model, shape.heads, shape.attention_window)

    def work(self, shape: TTTShape) -> Work:
        width = self._width(shape)
        per_channel = FLOPS_BESIDE_MATRICES + 12 * (shape.attention_window or 0)
        return Work(5 * shape.d_model * width, per_channel * width)

    def kept_bytes(self, shape: TTTShape, execution: Execution) -> float:
        window = shape.attention_window or 0
        if execution.has_triton:
            # The backward pass makes the scores of up to 512 queries again, one layer at a time.
            scores = 13 * (shape.heads or default_heads(shape.d_model)) * min(window, 512)
            layers = sum(shape.mixer_of(layer) == self.name for layer in range(shape.layers))
            return (34 + 2 * execution.element) * self._width(shape) + scores / max(1, layers)
        mask = execution.element * window
        return (24 + 9 * execution.element) * self._width(shape) + mask

    def _width(self, shape: TTTShape) -> int:
        return max(shape.d_model, 2 * (shape.heads or 1))


class _MiniBatchKind(_BuiltInKind):
    """TTT-Linear and TTT-MLP. The constants of their costs are fitted to measurements."""

    decodes_natively = True
    # They cannot forget, so training must show them how the fast weights drift in a long text.
    shortest_window = 512

    def __init__(self, name: str, is_mlp: bool) -> None:
        super().__init__(name)
        self._is_mlp = is_mlp

    def build(self, shape: TTTShape, layer: int = 0) -> "nn.Module":
        from fastweight._model.mixers.mini_batch_ttt import TTTMLP, TTTLinear, as_mixer

        return as_mixer(TTTMLP if self._is_mlp else TTTLinear, shape.d_model, self._heads(shape))

    def matrices(self, mixer: "nn.Module") -> list[str]:
        return [f"{name}_proj.weight" for name in "qvgo"]

    def width_step(self, heads: int | None) -> int:
        return 2 * (heads or 1)

    def work(self, shape: TTTShape) -> Work:
        per_channel = 5300 + 40 * self._fast_weights_per_channel(shape)
        return Work(4 * shape.d_model**2, per_channel * shape.d_model)

    def kept_bytes(self, shape: TTTShape, execution: Execution) -> float:
        activations, for_a_fast_weight = (32, 0.07) if execution.has_kernels else (100, 0.15)
        checkpoints = for_a_fast_weight * self._fast_weights_per_channel(shape)
        return (activations + checkpoints) * shape.d_model

    def _fast_weights_per_channel(self, shape: TTTShape) -> int:
        return (8 if self._is_mlp else 1) * shape.d_model // self._heads(shape)

    def _heads(self, shape: TTTShape) -> int:
        return shape.heads or dividing_heads(shape.d_model)


KINDS = {
    kind.name: kind
    for kind in (
        _DeltaKind("delta"),
        _AttentionKind("attention"),
        _MiniBatchKind("ttt-linear", is_mlp=False),
        _MiniBatchKind("ttt-mlp", is_mlp=True),
    )
}
BUILT_IN = {name: kind.build for name, kind in KINDS.items()}
"""All that an exported model needs of them."""
