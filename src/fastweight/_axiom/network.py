"""The model that the Axiom engine serves. Its `state_dict()` is the engine's weights file."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweight._axiom.rule import Backend, Inner, axiom_rule
from fastweight._axiom.shape import RATE_POSITIONS, AxiomShape
from fastweight._model.network import Conventions, LinearHeadNetwork, Role
from fastweight._model.state import State
from fastweight._ops.linear import embed, linear, without_autocast

MIN_KEEP = 0.001
GATE_OFFSET = 4.0
# The engine has no start token, whatever training used, and goes on from a prompt's own tokens.
ENGINE_CONVENTIONS = Conventions(
    start_token=None,
    block_limit=512,
    heals_prompts=False,
    reads_special_tokens=True,
    keeps_line_ends=True,
)


class Group(nn.Module):
    """Parameters under one prefix, which is how the engine names them."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor))

    def __getitem__(self, name: str) -> Tensor:
        return getattr(self, name)


def _kaiming(rows: int, d: int) -> Tensor:
    return torch.randn(rows, d) * math.sqrt(2 / d)


class AxiomBlock(nn.Module):
    def __init__(self, shape: AxiomShape) -> None:
        super().__init__()
        self.shape, d = shape, shape.d_model
        self.w_q = Group(weight=_kaiming(d, d))
        self.w_k = Group(weight=_kaiming(d, d))
        self.w_v = Group(weight=_kaiming(d, d))
        self.layer_norm = Group(weight=torch.ones(d))
        self.fast_bias = Group(fast_bias=torch.zeros(d))
        self.lr_scale = Group(lr_scale=torch.zeros(()))
        self.learnable_token_idx = Group(learnable_token_idx=torch.zeros(RATE_POSITIONS))
        self.w_lr = Group(weight=torch.zeros(d, 1), bias=torch.zeros(()))
        self.surprise = Group(alpha=torch.zeros(()), beta=torch.zeros(()))
        if shape.learned_gate:
            self.w_alpha = Group(weight=_kaiming(1, d), bias=(2 * torch.rand(1) - 1) / math.sqrt(d))

    def forward(
        self, x: Tensor, state: Tensor, positions: Tensor, resets: Tensor, backend: Backend | None
    ) -> tuple[Tensor, Tensor]:
        qkv = linear(x, torch.cat([self.w_q["weight"], self.w_k["weight"], self.w_v["weight"]]))
        # Half precision cannot tell a gate of 0.998 from one of 1.
        with without_autocast(x):
            rate = self.shape.inner_lr * self._rate_factor(x, positions)
            keep = self._keep(x) if self.shape.learned_gate else None
        inner = Inner(
            gain=self.layer_norm["weight"],
            bias=self.fast_bias["fast_bias"],
            sharpness=self.surprise["alpha"],
            threshold=self.surprise["beta"],
            eps=self.shape.norm_eps,
            stabilize=self.shape.stabilize,
            cut_gradient=self.shape.gradient == "token",
        )
        output, state = axiom_rule(qkv, rate, keep, state, resets, inner, backend)
        return output.to(x.dtype), state

    def _rate_factor(self, x: Tensor, positions: Tensor) -> Tensor:
        table = self.learnable_token_idx["learnable_token_idx"][:, None]
        learned = embed(positions.clamp(max=RATE_POSITIONS - 1), table)[..., 0]
        by_position = learned + (positions + 1).reciprocal()
        by_token = 2 * torch.sigmoid(x @ self.w_lr["weight"][:, 0] + self.w_lr["bias"])
        return 2 * self.lr_scale["lr_scale"].sigmoid() * by_position * by_token

    def _keep(self, x: Tensor) -> Tensor:
        logit = x @ self.w_alpha["weight"][0] + self.w_alpha["bias"] + GATE_OFFSET
        return MIN_KEEP + (1 - MIN_KEEP) * logit.sigmoid()


class AxiomNetwork(LinearHeadNetwork):
    """Embedding, a stack of fast-weight layers with nothing between them, norm and head.

    The state is `fast_weights.N` [B, d, d] for each layer, and the next token's `position` [B].
    """

    shape: AxiomShape
    backend: Backend | None = None
    """The form of the update rule. None is the fastest for the device."""

    def __init__(self, shape: AxiomShape, dropout: float = 0.0) -> None:
        super().__init__()
        self.shape = shape
        self.dropout = nn.Dropout(dropout)
        self.embeddings = nn.Embedding(shape.vocab_size, shape.d_model)
        for layer in range(shape.layers):
            self.add_module(f"native_block_{layer}", AxiomBlock(shape))
        self.ln_f = Group(weight=torch.zeros(shape.d_model))
        self.lm_head = Group(weight=_kaiming(shape.vocab_size, shape.d_model))

    @property
    def blocks(self) -> list[AxiomBlock]:
        return [child for child in self.children() if isinstance(child, AxiomBlock)]

    def block_modules(self) -> list[nn.Module]:
        return list(self.blocks)

    def features(self, tokens: Tensor, state: State, resets: Tensor) -> tuple[Tensor, State]:
        if state is None:
            state = self._fresh_state(len(tokens), tokens.device)
        positions = _positions(state["position"], resets)
        new_state = {"position": positions[:, -1]}
        x = embed(tokens, self.embeddings.weight)
        for layer, block in enumerate(self.blocks):
            name = f"fast_weights.{layer}"
            x, new_state[name] = block(x, state[name], positions[:, :-1], resets, self.backend)
        hidden = F.rms_norm(x, x.shape[-1:], self.ln_f["weight"], self.shape.norm_eps)
        return self.dropout(hidden), new_state

    def _fresh_state(self, batch: int, device: torch.device) -> State:
        identity = torch.eye(self.shape.d_model, device=device).expand(batch, -1, -1)
        state = {f"fast_weights.{layer}": identity for layer in range(self.shape.layers)}
        return state | {"position": torch.zeros(batch, dtype=torch.int64, device=device)}

    @property
    def head(self) -> Tensor:
        return self.lm_head["weight"]

    @property
    def conventions(self) -> Conventions:
        return ENGINE_CONVENTIONS

    def trained_roles(self) -> dict[str, Role]:
        layers = range(self.shape.layers)
        matrices = (f"native_block_{n}.w_{part}.weight" for n in layers for part in "qkv")
        return dict.fromkeys(matrices, Role.MATRIX) | {"lm_head.weight": Role.HEAD}


def _positions(first: Tensor, resets: Tensor) -> Tensor:
    """[B, T+1]: how far each token, and the one after the last, is from the latest reset."""
    index = torch.arange(resets.shape[1] + 1, device=resets.device)
    origin = torch.where(F.pad(resets, (0, 1)), index, -first[:, None])
    return index - origin.cummax(1).values
