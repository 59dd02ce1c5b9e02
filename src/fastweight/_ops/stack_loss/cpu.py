"""The kernel of csrc/stack_loss. Only the eager trainer calls it, so it is no operator."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.decode import LayerWeights
from fastweight._ops.delta_mixer import HEAD_SIZE, TAPS
from fastweight._ops.head.portable import LossWithGradients
from fastweight._ops.linear import compute_dtype
from fastweight._ops.recall_blend import FEATURES
from fastweight._ops.recall_gate.portable import CONTEXT, SIZES
from fastweight._ops.recall_lookup import SUMMARY, Evidence
from fastweight._ops.recall_lookup.cpu import check_evidence


class RecallInputs(NamedTuple):
    trust: Tensor
    into: Tensor
    gate: Tensor
    floor: float
    evidence: Evidence


def stack_loss(
    tokens: Tensor,
    targets: Tensor,
    head: Tensor,
    norm: Tensor,
    layers: Sequence[LayerWeights],
    recall: RecallInputs | None,
    *,
    start_token: int,
    dropout: float,
) -> Tensor:
    """The summed loss of `tokens` [B, T], read from an empty state. `head` starts with the embedding.

    Under bfloat16 autocast the factors of each product are rounded, and all else stays float32.
    """
    vocab = sizes("head", head, 2)[0] - (0 if recall is None else CONTEXT)
    weights = [head, norm, *(x for each in layers for x in (*each[:-1], *each.mixer))]
    weights += recall[:3] if recall else ()
    for index, (weight, shape) in enumerate(zip(weights, _shapes(head, layers, vocab), strict=False)):
        check(f"Weight {index}", weight, shape)
    _check_batch(tokens, targets, vocab, dropout)
    if recall is not None:
        check_evidence(tokens.shape, *recall.evidence)
    # One for each norm, as `add_norm` would draw them.
    count = 2 * len(layers) + 1
    seeds = torch.randint(1 << 32, (count,)) if dropout else tokens.new_zeros(count)
    settings = (compute_dtype(head) == torch.bfloat16, *tokens.shape, len(layers), vocab)
    settings += (start_token, float(dropout), float(recall.floor if recall else 0))
    evidence = [x.contiguous() for x in recall.evidence] if recall else [None] * 4

    def loss_and_gradients(*weights: Tensor) -> tuple[Tensor, ...]:
        dense, gradients = [x.contiguous() for x in weights], [empty_like(x) for x in weights]
        table = [
            (kernels.address(weight), gradient.data_ptr(), *(*weight.shape, 1)[:2])
            for weight, gradient in zip(dense, gradients, strict=True)
        ]
        batch = (torch.tensor(table), seeds, tokens.contiguous(), targets.contiguous(), *evidence)
        losses = head.new_empty(tokens.shape)
        kernels.call("stack_loss", *settings, *batch, out=(losses,))
        return losses.sum(), *gradients

    return LossWithGradients.apply(*weights, loss_and_gradients)


def _shapes(head: Tensor, layers: Sequence[LayerWeights], vocab: int) -> list[tuple[int, ...]]:
    """Those of the weights, in the order of `Stack` in stack.h. The last three are recall's."""
    d, hidden, heads = head.shape[1], len(layers[0].up), len(layers[0].mixer[2]) // 2
    width = heads * HEAD_SIZE
    block = [(d,), (d,), (hidden, d), (d, hidden)]
    block += [(4 * width + 2 * heads, d), (TAPS, 3 * width), (2 * heads,), (d, width)]
    recall = [(FEATURES,), (d, d + SUMMARY), (sum(SIZES) + vocab,)]
    return [head.shape, (d,), *itertools.chain(*[block] * len(layers)), *recall]


def _check_batch(tokens: Tensor, targets: Tensor, vocab: int, dropout: float) -> None:
    check("tokens", tokens, sizes("tokens", tokens, 2), torch.int64)
    check("targets", targets, tokens.shape, torch.int64)
    if not (tokens.numel() and 0 <= int(tokens.min()) <= int(tokens.max()) < vocab):
        raise InputError("There must be tokens, and all of them in the vocabulary.")
    if not 0 <= dropout < 1:
        raise InputError(f"A dropout of {dropout} must be in [0, 1).")
