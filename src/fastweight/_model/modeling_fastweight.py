"""A fastweight TTT model, as transformers expects a causal language model to look.

Exported folders carry a copy of this file, beside copies of those that hold the mathematics.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from fastweight._model.block_stack import BlockStack
from fastweight._model.mixers.built_in import BUILT_IN
from fastweight._model.shape import TTTShape
from fastweight._model.state import State, map_state
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.gate import log_probs
from fastweight._recall.indexing import build_index
from fastweight._recall.lookup import Evidence, look_up, no_evidence
from fastweight._recall.ngram_index import NgramIndex, as_ring
from fastweight._recall.spelling import Marked

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
    raise ImportError(
        f"This model needs transformers 5.17 or later, and this is {transformers.__version__}. "
        "Run: pip install --upgrade transformers"
    )

# `generate` passes a state on only under a name that it knows, and 5.17 does not know "cache".
_KNOWS_CACHE = hasattr(transformers.modeling_outputs.CausalLMOutputWithPast, "cache")
IGNORED_LABEL = -100
# Ignoring one of these would give wrong results without an error.
UNSUPPORTED = {
    "past_key_values": "Pass the `cache` of the last output as `cache`.",
    "inputs_embeds": "Pass `input_ids`.",
}


class RowMemory(NamedTuple):
    """What recall keeps of one row of a batch."""

    document: DocumentMemory
    unwritten: Marked = np.empty(0, np.int32)
    """The prompt's last token, and all that were generated after it."""


class FastweightConfig(transformers.PreTrainedConfig):  # type: ignore[misc]
    model_type = "fastweight"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "cache_params"]

    shape: dict[str, Any] | None = None
    corpus_tokens: int = 0
    """How many tokens of its training text the model holds."""
    use_cache: bool = True


@dataclasses.dataclass
class FastweightCache:
    """All that the model remembers. Its size is bounded, and `forward` leaves it as it is."""

    state: State
    length: int
    """The positions read so far, with padding."""
    recalled: list[RowMemory] | None = None
    is_compileable: ClassVar[bool] = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beams: Tensor) -> None:
        self.state = map_state(lambda each: each[beams.to(each.device)], self.state)
        if self.recalled is not None:
            self.recalled = [self.recalled[beam] for beam in beams.tolist()]


@dataclasses.dataclass
class FastweightOutput(transformers.utils.ModelOutput):  # type: ignore[misc]
    """For the releases of transformers whose own outputs have no `cache`."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache_params: FastweightCache | None = None

    @property
    def cache(self) -> FastweightCache | None:
        return self.cache_params


class FastweightNetwork(BlockStack):
    def __init__(self, shape: TTTShape) -> None:
        super().__init__(shape, lambda layer: BUILT_IN[shape.mixer_of(layer)](shape))

    def forward(
        self,
        tokens: Tensor,
        state: State = None,
        resets: Tensor | None = None,
        evidence: Evidence | None = None,
    ) -> tuple[Tensor, State]:
        resets = tokens == self.shape.start_token if resets is None else resets
        return self.features(tokens, state, resets, evidence)

    def logits(self, hidden: Tensor, evidence: Evidence | None) -> Tensor:
        if self.recall is None or evidence is None:
            return hidden @ self.head.T
        head = self.recall.extend_head(self.head)
        return log_probs(hidden, head, self.recall.gate, self.recall.spec, evidence)


class FastweightForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc]
    config_class = FastweightConfig
    base_model_prefix = "network"
    _no_split_modules: ClassVar[list[str]] = ["FastweightNetwork"]

    def __init__(self, config: FastweightConfig) -> None:
        super().__init__(config)
        self.network = FastweightNetwork(TTTShape.from_json(config.shape or {}))
        if config.corpus_tokens:
            self.register_buffer("corpus", torch.zeros(config.corpus_tokens, dtype=torch.int32))
        self.post_init()

    @functools.cached_property
    def _corpus_index(self) -> NgramIndex | None:
        if (recall := self.network.recall) is None or not self.config.corpus_tokens:
            return None
        ids, spelling = self.corpus.cpu().numpy(), recall.spelling.cpu().numpy()
        return build_index(as_ring(ids, self.network.shape.start_token), recall.spec, spelling)

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        prompt = kwargs.get("input_ids") if inputs is None else inputs
        kwargs.setdefault("prompt_length", 1 if prompt is None else prompt.shape[1])
        if not _KNOWS_CACHE and "cache" in kwargs:
            kwargs["cache_params"] = kwargs.pop("cache")
        return super().generate(inputs, *args, **kwargs)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, next_sequence_length: int | None = None, **kwargs: Any
    ) -> Any:
        """Under that other name, `generate` would read again what a given cache has read."""
        cache, mask = kwargs.get("cache_params"), kwargs.get("attention_mask")
        is_whole_text = mask is None or mask.shape[1] == input_ids.shape[1]
        if cache and is_whole_text and next_sequence_length is None:
            next_sequence_length = input_ids.shape[1] - cache.length
        return super().prepare_inputs_for_generation(
            input_ids, next_sequence_length=next_sequence_length, **kwargs
        )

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
        prompt_length: int | None = None,
        cache_params: FastweightCache | None = None,
        **kwargs: Any,
    ) -> Any:
        """Padding has no effect wherever it is, and repeats the logits of the token before it.

        Recall remembers the first `prompt_length` positions, and by default all of them.
        """
        for name, cure in UNSUPPORTED.items():
            if kwargs.get(name) is not None:
                raise ValueError(f"This model does not take `{name}`. {cure}")
        cache, length = cache or cache_params, input_ids.shape[1]
        total = length + (cache.length if cache else 0)
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        real = mask[:, -length:].bool()
        # A mask may leave out the positions in the cache, which then count as text.
        before = mask[:, :-length].sum(1, keepdim=True) + total - mask.shape[1]
        first = real & (before + real.cumsum(1) == 1)
        resets = first | (input_ids == self.network.shape.start_token)

        evidence = recalled = None
        if self.network.recall is not None:
            empty = RowMemory(self.network.recall.empty_document())
            rows = (cache and cache.recalled) or [empty] * len(input_ids)
            columns = length if prompt_length is None else prompt_length - (total - length)
            marked = input_ids.where(~resets, ~input_ids)
            evidence, recalled = _recall_batch(marked, real, columns, rows, self._corpus_index)
            evidence = evidence.to(input_ids.device)

        state = cache.state if cache else None
        if real.all():
            hidden, state = self.network(input_ids, state, resets, evidence)
        else:
            if cache:
                hidden, state = self._step_over_padding(input_ids, real, resets, evidence, state)
            else:
                hidden, state = self._read_padding_first(input_ids, real, resets, evidence)
            last_real = (real * torch.arange(length, device=real.device)).cummax(1).values
            hidden, evidence = _take(last_real, hidden, evidence)

        kept = operator.itemgetter((slice(None), slice(-logits_to_keep, None)))
        logits = self.network.logits(kept(hidden), evidence and evidence.map(kept))
        loss = None
        if labels is not None:
            labels = labels.to(real.device).masked_fill(~real | first, IGNORED_LABEL)
            loss = self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        use_cache = self.config.use_cache if use_cache is None else use_cache
        kind = (
            transformers.modeling_outputs.CausalLMOutputWithPast
            if _KNOWS_CACHE
            else FastweightOutput
        )
        output = kind(loss, logits, FastweightCache(state, total, recalled) if use_cache else None)
        return output.to_tuple() if return_dict is False else output

    def _read_padding_first(
        self, ids: Tensor, real: Tensor, resets: Tensor, evidence: Evidence | None
    ) -> tuple[Tensor, State]:
        """Move all padding to the left, where the reset at the first real token wipes it out."""
        order = real.int().argsort(dim=1, stable=True)
        ids, evidence = _take(order, ids, evidence)
        hidden, state = self.network(ids, None, resets.gather(1, order), evidence)
        return hidden.take_along_dim(order.argsort(1)[..., None], 1), state

    def _step_over_padding(
        self, ids: Tensor, real: Tensor, resets: Tensor, evidence: Evidence | None, state: State
    ) -> tuple[Tensor, State]:
        """A reset would lose the state, so go token by token and put it back after padding."""
        hiddens = []
        for index in range(ids.shape[1]):
            column = operator.itemgetter((slice(None), index, None))
            found = evidence and evidence.map(column)
            hidden, after = self.network(column(ids), state, column(resets), found)
            hiddens.append(hidden)
            state = map_state(functools.partial(_choose_rows, real[:, index]), after, state)
        return torch.cat(hiddens, 1), state


def _recall_batch(
    marked: Tensor,
    real: Tensor,
    prompt_columns: int,
    rows: Sequence[RowMemory],
    corpus: NgramIndex | None,
) -> tuple[Evidence, list[RowMemory]]:
    """The evidence for the tokens [B, T] that are `real`. Only a prompt's tokens are written."""
    evidence, after = no_evidence(rows[0].document.spec, *marked.shape), []
    marked, real = marked.to("cpu", torch.int32), real.cpu()
    for row, (document, unwritten) in enumerate(rows):
        columns = real[row].nonzero()[:, 0]
        for part in (columns[columns < prompt_columns], columns[columns >= prompt_columns]):
            if not len(part):
                continue
            tokens = np.concatenate([unwritten, marked[row, part].numpy()])
            if part[0] < prompt_columns:
                found, document = document.read(tokens, len(tokens), corpus)
                unwritten = tokens[-1:]
            else:
                found, unwritten = look_up(document.ahead(tokens, len(part), corpus)), tokens
            for place, each in zip(evidence, found, strict=True):
                place[row, part] = each[0, -len(part) :]
        after.append(RowMemory(document, unwritten))
    return evidence, after


def _take(
    columns: Tensor, values: Tensor, evidence: Evidence | None
) -> tuple[Tensor, Evidence | None]:
    take = operator.itemgetter(
        (torch.arange(len(columns), device=columns.device)[:, None], columns)
    )
    return take(values), evidence and evidence.map(take)


def _choose_rows(is_new: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return new.where(is_new.view(-1, *[1] * (new.ndim - 1)), old)
