"""A base that runs quantised. Its contexts hold only tokens, since its tree keeps all the rest."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastweight._model.pretrained.base_files import PretrainedShape
from fastweight._model.pretrained.frozen_base import Context, FrozenBase, Part
from fastweight._model.pretrained.quantised_llama import Indices, QuantisedLlama
from fastweight._model.pretrained.token_tree import TokenTree


class QuantisedBase(FrozenBase):
    def __init__(self, model: QuantisedLlama, shape: PretrainedShape) -> None:
        super().__init__(shape, model.opener)
        self.model, self.tree = model, TokenTree(model, shape.context)

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle holds none of the text that was read."""
        return QuantisedBase, (self.model, self._shape)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)[..., : self._shape.vocab_size]

    def read_all(
        self, parts: Sequence[Part], drafts: Sequence[Part] = ()
    ) -> list[tuple[Tensor, Context]]:
        strides = [self._texts(*part) for part in parts]
        wanted = list(itertools.chain.from_iterable(strides))
        wanted += [(self._texts(*draft)[0][0], 0) for draft in drafts]
        hidden = self.tree.hidden(*zip(*wanted, strict=True))
        contexts = (Context(torch.from_numpy(own[-1][0])) for own in strides)
        return list(zip(hidden.split([len(x) for _, x in parts]), contexts, strict=True))

    def unread(self, context: Context | None, tokens: Tensor) -> int:
        return sum(self.tree.unread(text) for text, _ in self._texts(context, tokens))

    def make_room(self, owner: object, contexts: Sequence[Context]) -> None:
        self.tree.claim(owner, sum(len(each.tokens) for each in contexts))

    def _texts(self, context: Context | None, tokens: Tensor) -> list[tuple[Indices, int]]:
        """What the base sees in each stride, and how many of those tokens are the given ones."""
        seen, rest = self._begun(context, tokens)
        strides = self._strides(seen, rest)
        texts = [(np.concatenate([a.numpy(), b.numpy()]), len(b)) for a, b in strides]
        return [(texts[0][0], texts[0][1] + len(tokens) - len(rest)), *texts[1:]]
