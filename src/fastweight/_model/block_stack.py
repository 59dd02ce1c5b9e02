"""An embedding, residual blocks of a mixer and an MLP, and a last norm."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fastweight._model.initialisation import random_matrix
from fastweight._model.shape import TTTShape
from fastweight._model.state import State
from fastweight._ops.add_norm import add_norm
from fastweight._ops.linear import embed
from fastweight._ops.mlp import mlp
from fastweight._recall.layer import RecallLayer
from fastweight._recall.lookup import Evidence


class Block(nn.Module):
    def __init__(self, shape: TTTShape, mixer: nn.Module, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.mixer_norm = nn.Parameter(torch.ones(shape.d_model))
        self.mixer = mixer
        self.mlp_norm = nn.Parameter(torch.ones(shape.d_model))
        self.up = random_matrix(shape.mlp_ratio * shape.d_model, shape.d_model)
        self.down = nn.Parameter(torch.zeros(shape.d_model, shape.mlp_ratio * shape.d_model))

    def forward(
        self, stream: Tensor | None, branch: Tensor, state: State, resets: Tensor
    ) -> tuple[Tensor, Tensor, State]:
        """The input is `stream + branch`, and so is the output.

        The sum is left to the norm that follows it, which takes both in one pass over memory.
        """
        dropout = self.dropout if self.training else 0.0
        stream, x = add_norm(stream, branch, self.mixer_norm, dropout)
        branch, state = self.mixer(x, state, resets)
        stream, x = add_norm(stream, branch, self.mlp_norm, dropout)
        return stream, mlp(x, self.up, self.down), state


class BlockStack(nn.Module):
    """Its state is a tuple of its mixers' states. The embedding is also the output head."""

    def __init__(
        self,
        shape: TTTShape,
        build_mixer: Callable[[int], nn.Module],
        dropout: float = 0.0,
    ) -> None:
        """`build_mixer` takes the index of a layer."""
        super().__init__()
        self.shape = shape
        self.dropout = dropout
        for _ in self.draw_weights(build_mixer):
            pass

    def draw_weights(self, build_mixer: Callable[[int], nn.Module]) -> Iterator[Block]:
        """Make all the weights anew on the default device, yielding each block once it has them."""
        shape = self.shape
        scale = 0.25 * shape.d_model**-0.5
        self.embedding = nn.Parameter(scale * torch.randn(shape.vocab_size, shape.d_model))
        self.blocks = nn.ModuleList()
        for layer in range(shape.layers):
            self.blocks.append(block := Block(shape, build_mixer(layer), self.dropout))
            yield block
        self.norm = nn.Parameter(torch.ones(shape.d_model))
        spec = shape.recall_spec
        self.recall = None if spec is None else RecallLayer(spec, shape.d_model, shape.vocab_size)

    def features(
        self, tokens: Tensor, state: State, resets: Tensor, evidence: Evidence | None = None
    ) -> tuple[Tensor, State]:
        stream = None
        branch = embed(tokens, self.embedding) * self.shape.d_model**0.5
        if self.recall is not None and evidence is not None:
            branch = branch + self.recall(self.embedding, evidence)
        new_state = []
        for block, before in zip(self.blocks, state or [None] * len(self.blocks), strict=True):
            stream, branch, after = block(stream, branch, before, resets)
            new_state.append(after)
        dropout = self.dropout if self.training else 0.0
        return add_norm(stream, branch, self.norm, dropout)[1], tuple(new_state)

    @property
    def head(self) -> Tensor:
        return self.embedding
