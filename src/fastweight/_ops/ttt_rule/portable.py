"""The rule of TTT-Linear and TTT-MLP in its dual form, in plain PyTorch for any device.

B is the batch, T the tokens, H the heads, D the head size and K the mini-batch size. A head's inner
model has P weights, which lie in one vector: W1, b1 and, in TTT-MLP, W2 and b2.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NORM_EPSILON = 1e-6
ROTARY_BASE = 10_000.0
HIDDEN_RATIO = 4
# The backward pass keeps the fast weights about this often, and computes the rest again.
_TOKENS_PER_CHECKPOINT = 64

Results = tuple[Tensor, Tensor, Tensor, Tensor]
_Layers = list[Tensor]
"""For each layer of the inner model [B, H, inputs + 1, outputs], with its bias as the last row."""


def checkpoint_interval(mini_batch_size: int) -> int:
    """In mini-batches."""
    return (_TOKENS_PER_CHECKPOINT + mini_batch_size - 1) // mini_batch_size


def layer_shapes(size: int, weights: int) -> list[tuple[int, int]]:
    """The inner model's matrices, each with a row for its bias, given how many weights it has."""
    hidden = HIDDEN_RATIO * size
    is_linear = weights == (size + 1) * size
    return [(size + 1, size)] if is_linear else [(size + 1, hidden), (hidden + 1, size)]


def split_layers(weights: Tensor, size: int) -> _Layers:
    shapes = layer_shapes(size, weights.shape[-1])
    parts = weights.split([rows * columns for rows, columns in shapes], dim=-1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


def rotate(x: Tensor, position: Tensor) -> Tensor:
    """Turn adjacent pairs of `x` [..., D] by the angles of `position` [...]."""
    size = x.shape[-1]
    exponents = torch.arange(0, size, 2, dtype=x.dtype, device=x.device) / size
    angles = position[..., None] * ROTARY_BASE**-exponents
    cos, sin = angles.cos(), angles.sin()
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)


class _MiniBatch(NamedTuple):
    """One of each row. A place without a token has a rate of zero."""

    q: Tensor
    """[B, H, K, D], as are the next two."""
    k: Tensor
    target: Tensor
    rate: Tensor
    is_fresh: Tensor | None
    """The rows that go back to the learned weights first, [B, 1, 1, 1]. None if there are none."""
    is_unfinished: Tensor | None
    """Likewise, those in which the call has ended before the end of a mini-batch."""


class _Learned(NamedTuple):
    initial: _Layers
    scales: Tensor
    norm_weight: Tensor
    norm_bias: Tensor


def ttt_rule(*arguments: Tensor | None, backend: str = "portable") -> Results:
    """See `dual_form`. Its loop depends on where the resets are, so it cannot be compiled."""
    is_compiling = torch.compiler.is_dynamo_compiling()
    return (torch.compiler.disable(dual_form) if is_compiling else dual_form)(*arguments)  # type: ignore[arg-type]


def dual_form(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rate: Tensor,
    scales: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    initial: Tensor,
    resets: Tensor,
    weights: Tensor | None,
    gradient_sum: Tensor | None,
    position: Tensor | None,
) -> Results:
    """The outputs [B, T, H, D], and the next `weights`, `gradient_sum` and `position`.

    `q`, `k` and `v` are [B, T, H, D], and not yet rotated. `rate` [B, T, H] is η, and `scales` [K]
    is τ. The inner norm's weight and bias are [H, D]. `initial` [H, P] is where the fast weights
    start, and go back to before each token that `resets` [B, T] marks.

    The state is None at the start. `weights` [B, H, P] are those at the start of the current
    mini-batch, `gradient_sum` is over its tokens so far, and `position` [B] counts those tokens.
    """
    (batch, _, _, size), span = q.shape, scales.shape[0]
    position = resets.new_zeros(batch, dtype=torch.int64) if position is None else position
    index, place, is_fresh, is_unfinished = _lay_out(resets.cpu(), position.cpu(), span)
    where = (index.to(q.device), torch.arange(batch, device=q.device)[:, None], place.to(q.device))

    def spread(x: Tensor) -> Tensor:
        """From [B, T, H, width] to [mini-batches, B, H, K, width]."""
        places = x.new_zeros(len(is_fresh), batch, span, *x.shape[2:])
        return places.index_put(where, x).transpose(2, 3).contiguous()

    def flags(table: Tensor) -> list[Tensor | None]:
        on_device = table.to(q.device)[..., None, None, None]
        return [rows if used else None for rows, used in zip(on_device, table.any(1), strict=True)]

    q, k = (rotate(spread(x), torch.arange(span, device=q.device)) for x in (q, k))
    columns = (q, k, spread(v) - k, spread(rate[..., None]))
    mini_batches = list(map(_MiniBatch, *columns, flags(is_fresh), flags(is_unfinished)))
    learned = _Learned(
        split_layers(initial, size), scales[:, None], norm_weight[:, None], norm_bias[:, None]
    )
    layers = split_layers(initial.expand(batch, -1, -1) if weights is None else weights, size)
    sums = None if gradient_sum is None else split_layers(gradient_sum, size)

    interval, run, outputs = checkpoint_interval(span), _run, []
    # `torch.func` cannot differentiate through a checkpoint.
    recomputes = torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active()
    if recomputes and len(mini_batches) > interval:
        from torch.utils.checkpoint import checkpoint

        run = functools.partial(checkpoint, _run, use_reentrant=False, preserve_rng_state=False)
    for first in range(0, len(mini_batches), interval):
        some, layers, sums = run(mini_batches[first : first + interval], learned, layers, sums)
        outputs += some

    weights = _join(layers)
    gradient_sum = torch.zeros_like(weights) if sums is None else _join(sums)
    out = torch.stack(outputs).transpose(2, 3)[where]
    return out, weights, gradient_sum, (where[2][:, -1] + 1) % span


def _lay_out(resets: Tensor, position: Tensor, span: int) -> Results:
    """Each token's mini-batch and place in it, [B, T], and the two flags, [mini-batches, B]."""
    rows, time = (torch.arange(count, device="cpu") for count in resets.shape)
    start = torch.where(resets, time, -(position[:, None] % span)).cummax(1).values
    place = (time - start) % span
    index = ((place == 0) & (time > 0)).cumsum(1)
    steps = torch.arange(max(index[:, -1].tolist(), default=0) + 1, device="cpu")[:, None]
    is_fresh = resets.new_zeros(len(steps), len(rows))
    is_fresh = is_fresh.index_put((index, rows[:, None]), resets, accumulate=True)
    return index, place, is_fresh, (steps >= index[:, -1]) & (place[:, -1] < span - 1)


def _join(layers: _Layers) -> Tensor:
    return torch.cat([layer.flatten(-2) for layer in layers], dim=-1)


def _run(
    mini_batches: list[_MiniBatch], learned: _Learned, layers: _Layers, sums: _Layers | None
) -> tuple[list[Tensor], _Layers, _Layers | None]:
    outputs, last_scale = [], learned.scales[-1]
    for batch in mini_batches:
        if (is_fresh := batch.is_fresh) is not None:
            layers = [a.where(is_fresh, b) for a, b in zip(learned.initial, layers, strict=True)]
            sums = sums and [each.masked_fill(is_fresh, 0) for each in sums]
        inputs, errors = _inner_gradients(batch, learned, layers)
        outputs.append(_read(batch.q, learned, layers, sums, inputs, errors))

        totals = [x.mT @ error for x, error in zip(inputs, errors, strict=True)]
        totals = totals if sums is None else list(map(torch.add, totals, sums))
        is_open = batch.is_unfinished
        step = -last_scale if is_open is None else -last_scale * ~is_open
        layers = [layer.addcmul(step, total) for layer, total in zip(layers, totals, strict=True)]
        sums = None if is_open is None else [total * is_open for total in totals]
    return outputs, layers, sums


def _with_one(x: Tensor) -> Tensor:
    """The input that meets a layer's bias."""
    return F.pad(x, (0, 1), value=1.0)


def _inner_gradients(
    batch: _MiniBatch, learned: _Learned, layers: _Layers
) -> tuple[_Layers, _Layers]:
    """Each layer's inputs and errors. A token's gradient times its rate is their outer product."""
    inputs = [_with_one(batch.k)]
    z = hidden = inputs[0] @ layers[0]
    if len(layers) == 2:
        inputs.append(_with_one(F.gelu(hidden, approximate="tanh")))
        z = inputs[1] @ layers[1]

    centred = z - z.mean(-1, keepdim=True)
    inverse_std = ((centred * centred).mean(-1, keepdim=True) + NORM_EPSILON).rsqrt()
    normed = centred * inverse_std
    predicted = learned.norm_bias.addcmul(normed, learned.norm_weight)
    grad = (predicted - batch.target) * learned.norm_weight
    along = (grad * normed).mean(-1, keepdim=True)
    error = (grad - grad.mean(-1, keepdim=True) - normed * along) * (inverse_std * batch.rate)
    if len(layers) == 1:
        return inputs, [error]
    passed_back = error @ layers[1][..., :-1, :].mT
    return inputs, [torch.ops.aten.gelu_backward(passed_back, hidden, approximate="tanh"), error]


def _read(
    q: Tensor,
    learned: _Learned,
    layers: _Layers,
    sums: _Layers | None,
    inputs: _Layers,
    errors: _Layers,
) -> Tensor:
    """Put each query through the weights as they are after its token, without forming them."""
    z = q
    for depth, layer in enumerate(layers):
        x = _with_one(F.gelu(z, approximate="tanh") if depth else z)
        change = (x @ inputs[depth].mT).tril() @ errors[depth]
        if sums is not None:
            change = change + x @ sums[depth]
        z = (x @ layer).addcmul(-learned.scales, change)
    normed = F.layer_norm(z, z.shape[-1:], eps=NORM_EPSILON)
    return (q + learned.norm_bias).addcmul(normed, learned.norm_weight)
