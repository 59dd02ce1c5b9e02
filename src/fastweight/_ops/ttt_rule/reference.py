"""The rule of TTT-Linear and TTT-MLP as its definition: a token at a time, by autograd."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweight._ops.ttt_rule.portable import NORM_EPSILON, Results, rotate, split_layers


def ttt_rule(*arguments: Any) -> Results:
    """The arguments are those of `portable.dual_form`."""
    q, k, v, rate, scales, norm_weight, norm_bias, initial, resets, *state = arguments
    weights, gradient_sum, position = state
    (batch, length, _, size), span = q.shape, scales.shape[0]

    def inner_model(weights: Tensor, z: Tensor) -> Tensor:
        for depth, layer in enumerate(split_layers(weights, size)):
            x = F.gelu(z, approximate="tanh") if depth else z
            z = torch.einsum("bhi,bhio->bho", x, layer[..., :-1, :]) + layer[..., -1, :]
        centred = z - z.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
        return norm_weight * centred / (variance + NORM_EPSILON).sqrt() + norm_bias

    def inner_loss(weights: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return 0.5 * (inner_model(weights, key) - (value - key)).square().sum()

    if weights is None or gradient_sum is None or position is None:
        weights = initial.expand(batch, -1, -1)
        gradient_sum = torch.zeros_like(weights)
        position = resets.new_zeros(batch, dtype=torch.int64)
    outputs = []
    for t in range(length):
        is_fresh = resets[:, t, None, None]
        weights = initial.where(is_fresh, weights)
        gradient_sum = gradient_sum.masked_fill(is_fresh, 0)
        position = position.masked_fill(resets[:, t], 0) % span

        query, key = (rotate(x[:, t], position[:, None]) for x in (q, k))
        gradient = torch.func.grad(inner_loss)(weights, key, v[:, t])
        gradient_sum = gradient_sum + rate[:, t, :, None] * gradient
        current = weights - scales[position, None, None] * gradient_sum
        outputs.append(query + inner_model(current, query))

        position = (position + 1) % span
        is_finished = (position == 0)[:, None, None]
        weights = current.where(is_finished, weights)
        gradient_sum = gradient_sum.masked_fill(is_finished, 0)
    return torch.stack(outputs, dim=1), weights, gradient_sum, position
