"""A base that transformers runs, in float32 unless autocast is on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._model.pretrained.base_files import PretrainedShape
from fastweight._model.pretrained.frozen_base import Context, FrozenBase, KeysAndValues, Part
from fastweight._tokens.prefix_cache import PrefixCache

# A pass of up to eight tokens costs about what one token does.
_SHORTEST_BLOCK, _LONGEST_BLOCK, _KEPT_BLOCKS = 8, 512, 32
_PROBE_TOKENS = 6


class TransformersBase(FrozenBase):
    def __init__(self, model: Any, shape: PretrainedShape) -> None:
        super().__init__(shape, getattr(model.config, "bos_token_id", None))
        self._model, self._blocks = model, self._new_cache()
        self._check()

    def move_to(self, device: torch.device) -> None:
        if device != self._model.device:
            self._model.to(device)
            self._blocks = self._new_cache()

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.get_output_embeddings()(hidden)[..., : self._shape.vocab_size]

    def read_all(
        self, parts: Sequence[Part], drafts: Sequence[Part] = ()
    ) -> list[tuple[Tensor, Context]]:
        return [self.read(*part) for part in parts]

    @torch.no_grad()
    def read(self, context: Context | None, tokens: Tensor) -> tuple[Tensor, Context]:
        count, outputs = len(tokens), list[Tensor]()
        if context is None:
            unread, past = self.opening.tokens, KeysAndValues()
            context, tokens = self.opening, self._begun(None, tokens)[1]
        else:
            unread, past = self._catch_up(context)
        for context_tokens, part in self._strides(context.tokens, tokens):
            if len(context_tokens) < len(context.tokens):
                unread, past = context_tokens, ()
            hidden, past = self._run(torch.cat([unread, part]), past)
            outputs.append(hidden[len(unread) :] if outputs else hidden)
            context, unread = Context(torch.cat([context_tokens, part]), past), part[:0]
        return torch.cat(outputs)[-count:], context

    def _catch_up(self, context: Context) -> tuple[Tensor, KeysAndValues]:
        """The few tokens that are left for the next pass, and the past of those before them."""
        if context.past or len(context.tokens) >= self._shape.context:
            return context.tokens[:0], context.past
        *_, (length, blocks) = self._blocks.walk(context.tokens.numpy(), (), self._add_block)
        return context.tokens[length:], _joined(blocks)

    def _add_block(
        self, blocks: tuple[KeysAndValues, ...], ids: npt.NDArray[np.int64]
    ) -> tuple[KeysAndValues, ...]:
        _, past = self._run(torch.from_numpy(ids), _joined(blocks))
        return *blocks, tuple(each[:, :, -len(ids) :].clone() for each in past)

    def _run(self, tokens: Tensor, past: KeysAndValues) -> tuple[Tensor, KeysAndValues]:
        from transformers import DynamicCache

        # Filling the cache through its constructor would copy the whole past once more.
        pairs = list(zip(past[::2], past[1::2], strict=True))
        cache = DynamicCache([(keys[:, :, :0], values[:, :, :0]) for keys, values in pairs])
        for layer, pair in zip(cache.layers, pairs, strict=True):
            layer.keys, layer.values = pair
        ids = tokens[None].to(self._model.device)
        output = self._model.base_model(input_ids=ids, cache=cache, use_cache=True)
        after = tuple(each for layer in cache.layers for each in (layer.keys, layer.values))
        return output.last_hidden_state[0], after

    @staticmethod
    def _new_cache() -> PrefixCache[tuple[KeysAndValues, ...]]:
        return PrefixCache(_KEPT_BLOCKS, _SHORTEST_BLOCK, _LONGEST_BLOCK)

    @torch.no_grad()
    def _check(self) -> None:
        """Read in two parts, a few tokens must give what transformers gives for them at once."""
        tokens = torch.linspace(0, self._shape.vocab_size - 1, _PROBE_TOKENS).long()
        refusal = InputError(
            f"The base {self._shape.base} is a {self._model.config.model_type} model, which "
            "fastweight cannot run. It takes causal transformers whose only state is keys and "
            "values, and whose logits are neither scaled nor capped. Give another --base."
        )
        try:
            expected = self._model(input_ids=tokens[None]).logits[0, :, : self._shape.vocab_size]
            first, past = self._run(tokens[:-2], ())
            found = self.logits(torch.cat([first, self._run(tokens[-2:], past)[0]]))
        except Exception as error:  # Whatever a model with another kind of state makes of it.
            raise refusal from error
        if not (past and (found - expected).abs().max() <= 1e-3 * expected.std()):
            raise refusal


def _joined(blocks: Sequence[KeysAndValues]) -> KeysAndValues:
    return tuple(torch.cat(parts, 2) for parts in zip(*blocks, strict=True))
