"""The default network: a stack of blocks with any pattern of mixers, and a tied head."""

from collections.abc import Sequence

import torch
from torch import nn

from fastweight._model.block_stack import BlockStack
from fastweight._model.decoder import Decoder, join_states
from fastweight._model.mixers.delta import LayerState, TTTLayer
from fastweight._model.mixers.registry import find_mixer
from fastweight._model.native_decoding import native_layers
from fastweight._model.network import FusedPass, LinearHeadNetwork, Role
from fastweight._model.shape import TTTShape
from fastweight._model.state import State
from fastweight._model.ttt_architecture import has_fused_pass
from fastweight._ops.decode import LayerWeights, TokenStep
from fastweight._ops.forms import runs_natively
from fastweight._ops.kernels import ACTIVATION_TYPES
from fastweight._ops.stack_loss import RecallWeights, StackLoss
from fastweight._optim.sharding import is_sharded
from fastweight._recall.lookup import Evidence

# Users' pickles look for `TTTLayer` and `LayerState` in this module.
__all__ = ["LayerState", "TTTLayer", "TTTNetwork"]

# With more rows than this, torch's matrix products win back their cost per call.
_LARGEST_NATIVE_BATCH = 16


class TTTNetwork(BlockStack, LinearHeadNetwork):
    shape: TTTShape

    def __init__(self, shape: TTTShape, dropout: float = 0.0) -> None:
        super().__init__(shape, self.build_mixer, dropout)
        self._roles = {"embedding": Role.HEAD}
        for layer, block in enumerate(self.blocks):
            own = find_mixer(shape.mixer_of(layer)).matrices(block.get_submodule("mixer"))
            for name in ("up", "down", *(f"mixer.{name}" for name in own)):
                self._roles[f"blocks.{layer}.{name}"] = Role.MATRIX

    def build_mixer(self, layer: int) -> nn.Module:
        return find_mixer(self.shape.mixer_of(layer)).build(self.shape, layer)

    def block_modules(self) -> list[nn.Module]:
        return list(self.blocks)

    def trained_roles(self) -> dict[str, Role]:
        return self._roles

    def fused_pass(self, window: int, dtype: torch.dtype) -> FusedPass | None:
        shape, head, recall = self.shape, self.head, self.recall
        # The kernel goes round the blocks' `forward`, where sharding and compiling do their work.
        is_wrapped = is_sharded(head) or any("forward" in vars(block) for block in self.blocks)
        is_native = head.is_cpu and runs_natively(head, head) and dtype in ACTIVATION_TYPES
        if is_wrapped or not (is_native and has_fused_pass(shape, window)):
            return None
        return StackLoss(
            head,
            self.norm,
            native_layers(shape, self.blocks) or (),
            None if recall is None else RecallWeights(**dict(recall.named_parameters())),
            start_token=shape.start_token,
            dropout=self.dropout if self.training else 0.0,
            gate_floor=float(shape.gate_floor),
            is_bfloat16=dtype == torch.bfloat16,
        )

    def decoder(self, states: Sequence[State], evidence: Evidence | None = None) -> Decoder:
        if (layers := self._native_layers(len(states))) is None:
            return super().decoder(states)
        return TokenStep(self.embedding, self.norm, layers, join_states(states))

    def _native_layers(self, rows: int) -> list[LayerWeights] | None:
        """None unless the native kernel is the way to decode this many rows."""
        if rows > _LARGEST_NATIVE_BATCH or not runs_natively(self.head, self.head):
            return None
        return native_layers(self.shape, self.blocks)
