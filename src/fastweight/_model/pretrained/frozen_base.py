"""A transformer that reads text of any length, through a context that slides in long strides."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._model.pretrained.base_files import PretrainedShape
from fastweight._tokens.prefix_cache import PrefixCache

KeysAndValues = tuple[Tensor, ...]
"""Two for each layer, each [1, heads, tokens, head size]."""

# A pass of up to eight tokens costs about what one token does.
_SHORTEST_BLOCK, _LONGEST_BLOCK, _KEPT_BLOCKS = 8, 512, 32
_PROBE_TOKENS = 6


class Context(NamedTuple):
    """What the base sees of one row. It never changes."""

    tokens: Tensor
    """On the CPU. The first is always the base's opening token."""
    past: KeysAndValues = ()
    """Of all those tokens, or empty until a prediction needs them."""


class FrozenBase:
    """It is not a module, so that optimizers, checkpoints and copies of a network pass it by."""

    def __init__(self, model: Any, shape: PretrainedShape) -> None:
        self._model, self._shape = model, shape
        opener = getattr(model.config, "bos_token_id", None)
        is_usable = isinstance(opener, int) and 0 <= opener < shape.vocab_size
        self.opening = Context(torch.tensor([opener if is_usable else shape.start_token]))
        self._blocks = self._new_cache()
        self._check()

    def __deepcopy__(self, memo: object) -> "FrozenBase":
        return self

    def move_to(self, device: torch.device) -> None:
        if device != self._model.device:
            self._model.to(device)
            self._blocks = self._new_cache()

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """A head may be padded with rows that stand for no token."""
        return self._model.get_output_embeddings()(hidden)[..., : self._shape.vocab_size]

    @torch.no_grad()
    def read(self, context: Context | None, tokens: Tensor) -> tuple[Tensor, Context]:
        """The last layer's output after each token. With no context, they open a document."""
        count, outputs = len(tokens), list[Tensor]()
        if context is None:
            unread, past = self.opening.tokens, KeysAndValues()
            context, tokens = self.opening, self._without_start(tokens)
        else:
            unread, past = self._catch_up(context)
        for context_tokens, part in self._strides(context.tokens, tokens):
            if len(context_tokens) < len(context.tokens):
                unread, past = context_tokens, ()
            hidden, past = self._run(torch.cat([unread, part]), past)
            outputs.append(hidden[len(unread) :] if outputs else hidden)
            context, unread = Context(torch.cat([context_tokens, part]), past), part[:0]
        return torch.cat(outputs)[-count:], context

    def skip(self, context: Context | None, tokens: Tensor) -> Context:
        """The context that `read` would give, at no cost until something is predicted from it."""
        if context is None:
            context, tokens = self.opening, self._without_start(tokens)
        *_, last = self._strides(context.tokens, tokens)
        return Context(torch.cat(last))

    def _without_start(self, tokens: Tensor) -> Tensor:
        """The base's own opening token stands in for ours."""
        return tokens[1:] if tokens[0] == self._shape.start_token else tokens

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
