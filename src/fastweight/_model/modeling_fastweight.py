"""A fastweight TTT model, as transformers expects a causal language model to look.

Exported folders carry a copy of this file, beside copies of those that hold the mathematics.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from fastweight._model.block_stack import BlockStack
from fastweight._model.mixers.built_in import BUILT_IN
from fastweight._model.shape import TTTShape
from fastweight._model.state import State, map_state

IGNORED_LABEL = -100
# Ignoring one of these would give wrong results without an error.
UNSUPPORTED = {
    "past_key_values": "Pass the `cache` of the last output as `cache`.",
    "inputs_embeds": "Pass `input_ids`.",
}


class FastweightConfig(PreTrainedConfig):  # type: ignore[misc]
    model_type = "fastweight"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache"]

    shape: dict[str, Any] | None = None
    use_cache: bool = True


@dataclasses.dataclass
class FastweightCache:
    """All that the model remembers. Its size is constant, and `forward` leaves it as it is."""

    state: State
    length: int
    """The positions read so far, with padding."""
    is_compileable: ClassVar[bool] = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beams: Tensor) -> None:
        self.state = map_state(lambda each: each[beams.to(each.device)], self.state)


class FastweightNetwork(BlockStack):
    def __init__(self, shape: TTTShape) -> None:
        super().__init__(shape, lambda layer: BUILT_IN[shape.mixer_of(layer)](shape))

    def forward(
        self, tokens: Tensor, state: State = None, resets: Tensor | None = None
    ) -> tuple[Tensor, State]:
        resets = tokens == self.shape.start_token if resets is None else resets
        return self.features(tokens, state, resets)


class FastweightForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = FastweightConfig
    base_model_prefix = "network"
    _no_split_modules: ClassVar[list[str]] = ["FastweightNetwork"]

    def __init__(self, config: FastweightConfig) -> None:
        super().__init__(config)
        self.network = FastweightNetwork(TTTShape(**config.shape or {}))
        self.post_init()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: FastweightCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Padding has no effect wherever it is, and repeats the logits of the token before it."""
        for name, cure in UNSUPPORTED.items():
            if kwargs.get(name) is not None:
                raise ValueError(f"This model does not take `{name}`. {cure}")
        length = input_ids.shape[1]
        total = length + (cache.length if cache else 0)
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        real = mask[:, -length:].bool()
        # A mask may leave out the positions in the cache, which then count as text.
        before = mask[:, :-length].sum(1, keepdim=True) + total - mask.shape[1]
        first = real & (before + real.cumsum(1) == 1)
        resets = first | (input_ids == self.network.shape.start_token)

        if real.all():
            hidden, state = self.network(input_ids, cache.state if cache else None, resets)
        else:
            if cache:
                hidden, state = self._step_over_padding(input_ids, real, resets, cache.state)
            else:
                hidden, state = self._read_padding_first(input_ids, real, resets)
            last_real = (real * torch.arange(length, device=real.device)).cummax(1).values
            hidden = hidden.take_along_dim(last_real[..., None], 1)

        logits = hidden[:, -logits_to_keep:] @ self.network.head.T
        loss = None
        if labels is not None:
            labels = labels.to(real.device).masked_fill(~real | first, IGNORED_LABEL)
            loss = self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        use_cache = self.config.use_cache if use_cache is None else use_cache
        output = CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=FastweightCache(state, total) if use_cache else None
        )
        return output.to_tuple() if return_dict is False else output

    def _read_padding_first(
        self, ids: Tensor, real: Tensor, resets: Tensor
    ) -> tuple[Tensor, State]:
        """Move all padding to the left, where the reset at the first real token wipes it out."""
        order = real.int().argsort(dim=1, stable=True)
        hidden, state = self.network(ids.gather(1, order), None, resets.gather(1, order))
        return hidden.take_along_dim(order.argsort(1)[..., None], 1), state

    def _step_over_padding(
        self, ids: Tensor, real: Tensor, resets: Tensor, state: State
    ) -> tuple[Tensor, State]:
        """A reset would lose the state, so go token by token and put it back after padding."""
        hiddens = []
        for index in range(ids.shape[1]):
            hidden, after = self.network(ids[:, index, None], state, resets[:, index, None])
            hiddens.append(hidden)
            state = map_state(functools.partial(_choose_rows, real[:, index]), after, state)
        return torch.cat(hiddens, 1), state


def _choose_rows(is_new: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return new.where(is_new.view(-1, *[1] * (new.ndim - 1)), old)
