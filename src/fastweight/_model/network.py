"""What the trainer and inference need from an architecture."""

import abc
import dataclasses

from torch import Tensor, nn

State = dict[str, Tensor]
"""All that a network remembers of the text so far. Each tensor has the batch as its first axis."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """The settings that every architecture has. Subclasses add theirs, as JSON values."""

    vocab_size: int
    d_model: int
    layers: int
    start_token: int
    """Opens every document, and so also ends the one before it."""


class Network(nn.Module, abc.ABC):
    """A recurrent language model. The logits are `hidden @ head.T`."""

    shape: Shape

    @abc.abstractmethod
    def forward(
        self, tokens: Tensor, state: State | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Read `tokens` [B, T] after `state`, giving hidden vectors [B, T, d] and the new state.

        Everything is forgotten just before each token where `resets` [B, T] is true, which by
        default is at every start token. `state` is not modified.
        """

    @property
    @abc.abstractmethod
    def head(self) -> Tensor:
        """The output matrix, [vocab_size, d_model]."""

    @abc.abstractmethod
    def hidden_matrices(self) -> list[str]:
        """The names of the parameters that Muon should train."""
