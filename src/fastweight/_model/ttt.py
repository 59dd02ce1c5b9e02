"""The default model: residual blocks of a TTT mixer and an MLP, with a tied output head."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastweight._model.network import Network, Shape, State
from fastweight._ops.add_norm import add_norm
from fastweight._ops.delta_mixer import HEAD_SIZE, TAPS, mix
from fastweight._ops.linear import linear
from fastweight._ops.mlp import mlp


@dataclasses.dataclass(frozen=True, kw_only=True)
class TTTShape(Shape):
    mlp_ratio: int = 4


class LayerState(NamedTuple):
    """What a TTT layer remembers, in float32 whatever the precision."""

    history: Tensor
    """The convolution's last inputs, [B, 3, 3 * heads * 32]."""
    fast_weights: Tensor
    """One matrix per head, [B, heads, 32, 32]."""


def _matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).uniform_(-(columns**-0.5), columns**-0.5))


class TTTLayer(nn.Module):
    """A drop-in for causal self-attention that has a state of constant size.

    Each head holds a 32×32 matrix of fast weights. For every token it takes one gradient step on
    ½‖Sᵀk − v‖², with a rate and a forget gate that the token chooses, and then reads Sᵀq.
    The output starts at zero, so the layer belongs on a residual branch.
    """

    def __init__(self, d_model: int, heads: int | None = None) -> None:
        super().__init__()
        self.heads = heads or max(1, d_model // HEAD_SIZE)
        width = self.heads * HEAD_SIZE
        self.project = _matrix(4 * width + 2 * self.heads, d_model)
        self.taps = nn.Parameter(torch.empty(TAPS, 3 * width).uniform_(-0.5, 0.5))
        # The heads start with memories from twenty tokens long to about four hundred.
        # Once transformers has loaded a model, `linspace` may ignore the default device.
        forget = torch.linspace(6.0, 3.0, self.heads, device=self.taps.device)
        self.gate_bias = nn.Parameter(torch.cat([torch.zeros(self.heads), forget]))
        self.out = nn.Parameter(torch.zeros(d_model, width))
        self._start_as_lookup(width)

    @torch.no_grad()
    def _start_as_lookup(self, width: int) -> None:
        """Make each key the query of the token before, so that a query finds what followed it.

        Copying from the context is then there from the start, rather than after a plateau.
        """
        self.project[width : 2 * width] = self.project[:width]
        query, key, value = self.taps.split(width, dim=1)
        query[0], query[1], query[-1] = 0.0, 0.5 * query[1], 0.7
        key.copy_(query.roll(-1, dims=0))
        value[:-1], value[-1] = 0.3 * value[:-1], 0.7

    def forward(
        self, x: Tensor, state: LayerState | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, LayerState]:
        """Mix `x` [B, T, d_model], forgetting everything before each token marked in `resets`."""
        batch, length, _ = x.shape
        if length == 0:
            raise ValueError("The input must have at least one token.")
        if state is None:
            dtype = torch.promote_types(x.dtype, torch.float32)
            state = LayerState(
                x.new_zeros(batch, TAPS - 1, self.taps.shape[1], dtype=dtype),
                x.new_zeros(batch, self.heads, HEAD_SIZE, HEAD_SIZE, dtype=dtype),
            )
        if resets is None:
            resets = x.new_zeros(batch, length, dtype=torch.bool)
        mixed, *new_state = mix(linear(x, self.project), self.taps, self.gate_bias, resets, *state)
        return linear(mixed, self.out), LayerState(*new_state)


class Block(nn.Module):
    def __init__(self, shape: TTTShape) -> None:
        super().__init__()
        self.mixer_norm = nn.Parameter(torch.ones(shape.d_model))
        self.mixer = TTTLayer(shape.d_model)
        self.mlp_norm = nn.Parameter(torch.ones(shape.d_model))
        self.up = _matrix(shape.mlp_ratio * shape.d_model, shape.d_model)
        self.down = nn.Parameter(torch.zeros(shape.d_model, shape.mlp_ratio * shape.d_model))


class TTTNetwork(Network):
    shape: TTTShape

    def __init__(self, shape: TTTShape, dropout: float = 0.0) -> None:
        super().__init__()
        self.shape = shape
        self.dropout = dropout
        scale = 0.5 * shape.d_model**-0.5
        self.embedding = nn.Parameter(scale * torch.randn(shape.vocab_size, shape.d_model))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.Parameter(torch.ones(shape.d_model))

    def forward(
        self, tokens: Tensor, state: State | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, State]:
        if resets is None:
            resets = tokens == self.shape.start_token
        dropout = self.dropout if self.training else 0.0
        # Each branch is added to the stream by the norm that follows it, in one pass over memory.
        stream = None
        branch = nn.functional.embedding(tokens, self.embedding) * self.shape.d_model**0.5
        new_state: State = {}
        for index, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            names = [f"{index}.{field}" for field in LayerState._fields]
            before = None if state is None else LayerState(*(state[name] for name in names))
            stream, x = add_norm(stream, branch, block.mixer_norm, dropout)
            branch, after = block.mixer(x, before, resets)
            new_state.update(zip(names, after, strict=True))
            stream, x = add_norm(stream, branch, block.mlp_norm, dropout)
            branch = mlp(x, block.up, block.down)
        return add_norm(stream, branch, self.norm, dropout)[1], new_state

    @property
    def head(self) -> Tensor:
        return self.embedding

    def hidden_matrices(self) -> list[str]:
        matrices = (".project", ".out", ".up", ".down")
        return [name for name, _ in self.named_parameters() if name.endswith(matrices)]
