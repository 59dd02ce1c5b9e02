"""The default network: blocks with any pattern of mixers, a tied head, and perhaps recall."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastweight._model.block_stack import BlockStack
from fastweight._model.fused_pass import StackLoss
from fastweight._model.mixers.delta import TTTLayer
from fastweight._model.mixers.mini_batch_ttt import MiniBatchTTT
from fastweight._model.mixers.registry import find_mixer
from fastweight._model.network import (
    Decoder,
    Drafter,
    FusedPass,
    LinearHeadNetwork,
    Logits,
    Network,
    Role,
    Weights,
)
from fastweight._model.shape import TTTShape, recall_spec_of
from fastweight._model.state import State, join_states
from fastweight._ops.decode import (
    AddedInput,
    DeltaWeights,
    LayerWeights,
    MiniBatchWeights,
    TokenStep,
)
from fastweight._ops.forms import runs_natively
from fastweight._ops.kernels import ACTIVATION_TYPES
from fastweight._optim.sharding import is_sharded, local, part_like
from fastweight._recall.blend.cpu import bind_blend
from fastweight._recall.compiled import is_compiled
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.gate import gated_loss, gated_token_losses, log_probs
from fastweight._recall.gate.cpu import bind_gate
from fastweight._recall.gate.portable import named_weights
from fastweight._recall.layer import RecallLayer
from fastweight._recall.lookup import Evidence, no_evidence
from fastweight._recall.spec import RecallSpec
from fastweight._recall.spelling import Spelling

# With more rows than this, torch's matrix products win back their cost per call.
_LARGEST_NATIVE_BATCH = 16
# The bias of a new gate on a trained network. From scratch, a gate that is ajar learns sooner.
_SHUT = -12.0


class TTTNetwork(BlockStack, LinearHeadNetwork):
    shape: TTTShape

    def __init__(self, shape: TTTShape, dropout: float = 0.0, fused_window: int = 0) -> None:
        """`fused_window` is the longest that it takes in a fused pass, if it has one."""
        super().__init__(shape, self.build_mixer, dropout)
        self._fused_window = fused_window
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
        head = self.head
        # The kernel goes round the blocks' `forward`, where sharding and compiling do their work.
        is_wrapped = is_sharded(head) or any("forward" in vars(block) for block in self.blocks)
        is_suited = window <= self._fused_window and head.is_cpu and dtype in ACTIVATION_TYPES
        if is_wrapped or not is_suited or (layers := self._native_layers()) is None:
            return None
        return StackLoss(
            head,
            self.norm,
            layers,
            self.recall,
            start_token=self.shape.start_token,
            dropout=self.dropout if self.training else 0.0,
            is_bfloat16=dtype == torch.bfloat16,
        )

    def decoder(
        self,
        states: Sequence[State],
        evidence: Evidence | None = None,
        drafters: Sequence[Drafter] = (),
    ) -> Decoder:
        if (layers := self._native_layers(len(states))) is None:
            return super().decoder(states)
        return TokenStep(self.embedding, self.norm, layers, join_states(states))

    @torch.no_grad()
    def _native_layers(self, rows: int = 1) -> list[LayerWeights] | None:
        """For the kernels that run all blocks in one call. None unless they suit this many rows."""
        if (
            rows > _LARGEST_NATIVE_BATCH
            or not runs_natively(self.head, self.head)
            or not all(find_mixer(name).decodes_natively for name in self.shape.pattern)
            or not (self.recall is None or is_compiled(self.recall.spec))
        ):
            return None
        return [_weights_of_block(block) for block in self.blocks]


def _weights_of_block(block: Any) -> LayerWeights:
    """By name, so that a parameter which the kernel does not know is an error."""
    own = dict(block.named_parameters(recurse=False))
    return LayerWeights(**own, mixer=_weights_of(block.mixer))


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


@dataclasses.dataclass(frozen=True)
class RecalledFeatures:
    hidden: Tensor
    evidence: Evidence

    def __getitem__(self, positions: Any) -> "RecalledFeatures":
        return RecalledFeatures(self.hidden[positions], self.evidence.map(lambda x: x[positions]))


class RecallingNetwork(TTTNetwork):
    recall: RecallLayer
    absorbs_evidence = True

    def trained_roles(self) -> dict[str, Role]:
        return super().trained_roles() | {"recall.into": Role.MATRIX}

    def empty_document(self) -> DocumentMemory:
        return self.recall.empty_document()

    def learn_spelling(self, spelling: Spelling) -> None:
        self.recall.spelling.copy_(torch.from_numpy(spelling[:, : self.recall.spelling.shape[1]]))

    def start_from(self, origin: Weights, source: Path) -> None:
        super().start_from(origin, source)
        if recall_spec_of(origin.shape) is None:
            gate = self.recall.gate  # It may be sharded.
            is_bias = torch.zeros(len(gate), dtype=torch.bool)
            named_weights(is_bias, self.recall.spec).added_bias.fill_(True)
            local(gate).detach().masked_fill_(part_like(is_bias, gate), _SHUT)

    def features_given(
        self, evidence: Evidence | None, tokens: Tensor, state: State, resets: Tensor
    ) -> tuple[RecalledFeatures, State]:
        evidence = (evidence or no_evidence(self.recall.spec, *tokens.shape)).to(tokens.device)
        hidden, state = self.features(tokens, state, resets, evidence)
        return RecalledFeatures(hidden, evidence), state

    def _gate_inputs(
        self, features: RecalledFeatures
    ) -> tuple[Tensor, Tensor, Tensor, RecallSpec, Evidence]:
        head = self.recall.extend_head(self.head)
        return features.hidden, head, self.recall.gate, self.recall.spec, features.evidence

    def logits(self, features: Any) -> Tensor:
        return log_probs(*self._gate_inputs(features))

    log_probs = logits
    token_and_subset_losses = Network.token_and_subset_losses

    def summed_loss(self, features: Any, targets: Tensor) -> Tensor:
        return gated_loss(*self._gate_inputs(features), targets)

    def token_losses(self, features: Any, targets: Tensor) -> Tensor:
        return gated_token_losses(*self._gate_inputs(features), targets)

    @torch.no_grad()
    def decoder(
        self,
        states: Sequence[State],
        evidence: Evidence | None = None,
        drafters: Sequence[Drafter] = (),
    ) -> Decoder:
        if evidence is None or (layers := self._native_layers(len(states))) is None:
            return Network.decoder(self, states, evidence)
        recall, rows = self.recall, evidence.map(lambda each: each[:, 0])
        blended, blend = bind_blend(self.embedding, recall.trust, recall.spec, rows)
        head, added = recall.extend_head(self.head), AddedInput(blended, recall.into)
        step = TokenStep(head, self.norm, layers, join_states(states), added)
        gate = bind_gate(step.logits, recall.gate, recall.spec, rows)
        vocab_size = self.shape.vocab_size

        def decode(tokens: Sequence[int], parents: Sequence[int] | None = None) -> Logits:
            blend()
            values = step(tokens, parents)
            gate()
            return values[:, :vocab_size]

        return decode
