"""A transformer of Llama's kind with 8-bit weights, as csrc/llama runs it.

Every size is padded with zeros to a multiple of 32, and so is a head, in each of its halves.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from fastweight._ops import kernels

MODEL_TYPES = ("llama", "mistral", "qwen2")
_PANEL = 32
_MATRICES = ("qkv", "attended", "gate_and_up", "down")

Indices = npt.NDArray[np.int64]


class QuantisedLlama:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._sizes: list[int] = tensors["sizes"].tolist()
        self.layers, self.width, self._padded_width, _, self.kv_heads, self.head, _ = self._sizes
        self._weights = [tensors[x] for x in ("norms", "bias", "rotations")]
        self._weights += [tensors[x + part] for x in _MATRICES for part in ("", "_scales")]
        name = "embedding" if "embedding" in tensors else "head"
        self._embedding = tensors[name], tensors[f"{name}_scales"]
        self._epsilon = tensors["epsilon"].item()
        self.opener = int(tensors["opener"])
        self.threads: int | None = None
        """With None it has as many as torch."""

    def new_cache(self, slots: int) -> Tensor:
        """Keys and values, as bfloat16. The system gives it memory only as it is written."""
        return torch.empty(self.layers, self.kv_heads, slots, self.head, dtype=torch.float32)

    def read(
        self, cache: Tensor, slots: Indices, parents: Indices, own: Indices, tokens: Indices
    ) -> Tensor:
        """The last layer's output for the `tokens`, whose keys and values go into the cache.

        A *column* is a token that the pass sees. Each has a slot, and the column before it in its
        text, or -1. The tokens' `own` columns rise, and all others have been read before.
        """
        values, scales = self._embedding
        embedded = values[tokens // _PANEL, :, tokens % _PANEL].flatten(1)
        stream = (embedded * scales[tokens, None]).contiguous()
        columns = map(torch.from_numpy, (slots, parents))
        arguments: tuple[Any, ...] = (
            cache.shape[2],
            cache,
            *columns,
            len(own),
            torch.from_numpy(own),
            stream,
        )
        weights: tuple[Any, ...] = (*self._sizes, self._epsilon, *self._weights)
        kernels.call("llama_read", *weights, *arguments, threads=self.threads)
        return stream[:, : self.width]

    def logits(self, hidden: Tensor) -> Tensor:
        rows, scales = _padded(hidden.reshape(-1, self.width).float()), self._tensors["head_scales"]
        out = torch.empty(len(rows), len(scales), dtype=torch.float32)
        sizes, head = (len(rows), len(scales), self._padded_width), self._tensors["head"]
        kernels.call("quantised_product", *sizes, head, scales, rows, out, threads=self.threads)
        return out.view(*hidden.shape[:-1], -1)


def why_unsupported(config: Mapping[str, Any], context: int) -> str | None:
    """Whatever this misses, comparing the results finds."""
    if (kind := config.get("model_type")) not in MODEL_TYPES:
        return f"only {', '.join(MODEL_TYPES)} models have a quantised form, and this is a {kind}"
    window = config.get("use_sliding_window", kind == "mistral") and config.get("sliding_window")
    is_usual = config.get("hidden_act", "silu") == "silu" and not config.get("mlp_bias")
    if not is_usual or config.get("attention_bias") or (window and window < context):
        return "its activation, biases or sliding window have no quantised form"
    return None


@torch.no_grad()
def quantise_llama(model: Any, context: int) -> dict[str, Tensor]:
    """The tensors of a `QuantisedLlama`, from a model of transformers."""
    config, body = model.config, model.base_model
    head = body.layers[0].self_attn.head_dim
    layers = [_layer(each, head) for each in body.layers]
    tensors = {name: torch.stack([each[name] for each in layers]) for name in layers[0]}
    tensors["norms"] = torch.cat([tensors["norms"].flatten(0, 1), _padded(body.norm.weight)[None]])
    embedding, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    tensors["head"], tensors["head_scales"] = _quantised(output)
    if not torch.equal(embedding, output):
        tensors["embedding"], tensors["embedding_scales"] = _quantised(embedding)
    cosines, sines = body.rotary_emb(body.norm.weight, torch.arange(context)[None])
    angles = torch.cat([cosines[0, :, : head // 2], sines[0, :, : head // 2]], 1)
    tensors["rotations"] = _by_head(angles, head)
    widths = (config.hidden_size, tensors["norms"].shape[1])
    heads = (config.num_attention_heads, config.num_key_value_heads, tensors["rotations"].shape[1])
    units = tensors["gate_and_up_scales"].shape[1] // 2
    tensors["sizes"] = torch.tensor([len(layers), *widths, *heads, units])
    tensors["epsilon"] = torch.tensor(config.rms_norm_eps, dtype=torch.float64)
    return {name: each.contiguous() for name, each in tensors.items()}


def _layer(layer: Any, head: int) -> dict[str, Tensor]:
    attention, mlp = layer.self_attn, layer.mlp
    maps = (attention.q_proj, attention.k_proj, attention.v_proj)
    gains = (attention.scaling, 1.0, 1.0)
    weights = torch.cat([x.weight * gain for x, gain in zip(maps, gains, strict=True)])
    biases = (torch.zeros(x.out_features) if x.bias is None else x.bias for x in maps)
    bias = torch.cat([x * gain for x, gain in zip(biases, gains, strict=True)])
    matrices = (
        _by_head(weights.T, head).T,
        _by_head(attention.o_proj.weight, head),
        torch.cat([_padded(x.weight.T).T for x in (mlp.gate_proj, mlp.up_proj)]),
        mlp.down_proj.weight,
    )
    norms = torch.stack([layer.input_layernorm.weight, layer.post_attention_layernorm.weight])
    tensors = {"norms": _padded(norms), "bias": _by_head(bias, head)}
    for name, matrix in zip(_MATRICES, matrices, strict=True):
        tensors[name], tensors[f"{name}_scales"] = _quantised(matrix)
    return tensors


def _quantised(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """With a scale for each output, and in the order of `QuantisedMatrix`."""
    matrix = _padded(_padded(matrix).T).T
    scales = matrix.abs().amax(1).clamp(min=1e-30) / 127
    values = (matrix / scales[:, None]).round().to(torch.int8)
    return values.reshape(len(matrix) // _PANEL, _PANEL, -1, 2).transpose(1, 2), scales


def _padded(tensor: Tensor, multiple: int = _PANEL) -> Tensor:
    return F.pad(tensor, (0, -tensor.shape[-1] % multiple)).contiguous()


def _by_head(tensor: Tensor, head: int) -> Tensor:
    return _padded(tensor.unflatten(-1, (-1, head // 2)), _PANEL // 2).flatten(-2)
