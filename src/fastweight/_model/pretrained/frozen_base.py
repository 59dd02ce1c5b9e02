"""A transformer that reads text of any length, through a context that slides in long strides."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastweight._model.pretrained.base_files import PretrainedShape

KeysAndValues = tuple[Tensor, ...]
"""Two for each layer, each [1, heads, tokens, head size]."""


class Context(NamedTuple):
    """What the base sees of one row. It never changes."""

    tokens: Tensor
    """On the CPU. The first is always the base's opening token."""
    past: KeysAndValues = ()
    """Of all those tokens, or empty until a prediction needs them."""


Part = tuple[Context | None, Tensor]
"""Tokens after a context. With none, they open a document."""


class FrozenBase(abc.ABC):
    """It is not a module, so that optimizers, checkpoints and copies of a network pass it by."""

    def __init__(self, shape: PretrainedShape, opener: object) -> None:
        self._shape = shape
        is_usable = isinstance(opener, int) and 0 <= opener < shape.vocab_size
        self.opening = Context(torch.tensor([opener if is_usable else shape.start_token]))

    def __deepcopy__(self, memo: object) -> "FrozenBase":
        return self

    @abc.abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """A head may be padded with rows that stand for no token, which are left out."""

    @abc.abstractmethod
    def read_all(
        self, parts: Sequence[Part], drafts: Sequence[Part] = ()
    ) -> list[tuple[Tensor, Context]]:
        """For each part, the last layer's output after each token, and the context after them all.

        `drafts` may be asked for next. Reading them now never changes a result.
        """

    def unread(self, context: Context | None, tokens: Tensor) -> int | None:
        """How many tokens reading these would cost. None if it keeps no drafts, and cannot tell."""
        return None

    def make_room(self, owner: object, contexts: Sequence[Context]) -> None:  # noqa: B027
        """Keep these at hand for as long as `owner` lives."""

    def move_to(self, device: torch.device) -> None:  # noqa: B027
        """Only one in transformers runs off the CPU."""

    def skip(self, context: Context | None, tokens: Tensor) -> Context:
        """The context that reading would give, at no cost until something is predicted from it."""
        return Context(torch.cat(self._strides(*self._begun(context, tokens))[-1]))

    def _begun(self, context: Context | None, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """What is seen, and what is to be read. The base's own opening token stands in for ours."""
        if context is not None:
            return context.tokens, tokens
        return self.opening.tokens, tokens[1:] if tokens[0] == self._shape.start_token else tokens

    def _strides(self, seen: Tensor, tokens: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The tokens in parts, each after what it sees. A full context keeps its last quarter."""
        limit, strides = self._shape.context, list[tuple[Tensor, Tensor]]()
        while len(tokens) or not strides:
            if len(seen) >= limit:
                seen = torch.cat([seen[:1], seen[-(limit // 4) :]])
            part, tokens = tokens[: limit - len(seen)], tokens[limit - len(seen) :]
            strides.append((seen, part))
            seen = torch.cat([seen, part])
        return strides
