"""Axiom's update rule in chunks, as in portable.py, with the loop over a chunk's tokens in Triton.

Only the state goes from chunk to chunk. All else is done for every chunk at once, and resets are
folded into the decay, so the host never looks at a value unless the state is clamped.

A kernel's program takes one sequence. With O[t, s] how much of write s token t's key recalls,

    p = pending[t] + Σ O[t, s] u[s]        the prediction
    u[t] = η (target − keep · error / spread), or −η error / spread without a gate

The writes so far, or in the backward pass the later predictions' gradients, stay in registers.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fastweight._axiom.rule import portable
from fastweight._axiom.rule.reference import ERROR_EPS, KEY_EPS, STATE_LIMIT, Inner
from fastweight._ops.argument_checks import dense
from fastweight._ops.second_derivatives import refuse_second_derivatives
from fastweight._ops.triton_support import on_device_of
from fastweight._progress import log

CHUNK = 32
_ERROR_EPS = tl.constexpr(ERROR_EPS)


def axiom_rule(
    qkv: Tensor, rate: Tensor, keep: Tensor | None, state: Tensor, resets: Tensor, inner: Inner
) -> tuple[Tensor, Tensor]:
    """See `axiom_rule` in this package."""
    length, first_state = qkv.shape[1], state
    size = min(CHUNK, triton.next_power_of_2(length))

    def past(x: Tensor) -> Tensor:
        return x.detach() if inner.cut_gradient else x

    def chunked(x: Tensor, padding: float = 0) -> Tensor:
        """[chunks, B, size, ...]. Padding neither writes nor forgets."""
        padded = F.pad(x, (*[0, 0] * (x.ndim - 2), 0, -length % size), value=padding)
        return padded.unflatten(1, (-1, size)).transpose(0, 1).contiguous()

    q, k, v = chunked(qkv).chunk(3, dim=-1)
    keys = k / (k.norm(dim=-1, keepdim=True) + KEY_EPS) if inner.stabilize else k
    rates = chunked(rate)
    decay = torch.ones_like(rates) if keep is None else chunked(keep, 1)
    of_state, of_identity, of_writes = _what_is_left(past(decay), chunked(resets))
    overlaps = of_writes[..., :-1, :] * (keys @ past(keys).mT)
    from_identity = of_identity[..., :-1, :] * keys + inner.bias
    keys_at_end = of_writes[..., -1, :, None] * keys
    from_state = of_state[..., :-1, :] * keys
    identity = torch.eye(state.shape[-1], device=state.device)
    learner = torch.cat([inner.gain, inner.sharpness[None], inner.threshold[None]])

    starts, all_writes = [], []
    by_chunk = from_state, from_identity, keys_at_end, overlaps, v - k, rates, decay
    for chunk, parts in enumerate(zip(*(x.unbind() for x in by_chunk), strict=True)):
        looked_up, added, at_end, *tokens, gates = parts
        starts.append(state := past(state))
        pending = torch.baddbmm(added, looked_up, state.mT)
        writes = _Writes.apply(pending, *tokens, None if keep is None else gates, learner, inner)
        all_writes.append(writes)
        kept = of_state[chunk, :, -1:] * state + of_identity[chunk, :, -1:] * identity
        state = torch.baddbmm(kept, writes.mT, at_end)
    states, writes = torch.stack(starts), torch.stack(all_writes)
    if inner.stabilize and _may_reach_the_limit(states, writes, keys):
        _warn_of_clamping()
        return portable.axiom_rule(qkv, rate, keep, first_state, resets, inner)

    recalled = of_state[..., :-1, :] * (q @ states) + of_identity[..., :-1, :] * q
    recalled = recalled + (of_writes[..., :-1, :] * (q @ past(writes).mT)) @ past(keys)
    read = decay[..., None] * recalled + (q * writes).sum(-1, keepdim=True) * keys
    output = F.layer_norm(q + read, q.shape[-1:], inner.gain, eps=inner.eps)
    return output.transpose(0, 1).flatten(1, 2)[:, :length], past(state)


def _what_is_left(decay: Tensor, resets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the chunk's first state, of the identity that a reset brings, and of each write.

    Row t is for token t, after its reset and before its update. A last row is for the next chunk.
    """
    left = portable.decay_products(decay.flatten(0, 1)).unflatten(0, decay.shape[:2])
    document = F.pad(resets, (0, 1)).cumsum(-1)
    is_same = document[..., None] == document[..., None, :-1]
    of_identity = (left[..., :-1] * (is_same & resets[..., None, :])).sum(-1, keepdim=True)
    return left[..., :1] * (document == 0)[..., None], of_identity, left[..., 1:] * is_same


@torch.no_grad()
def _may_reach_the_limit(states: Tensor, writes: Tensor, keys: Tensor) -> bool:
    """Clamping is not an update that a chunk can make. An identity has entries of at most 1."""
    return bool((states.abs().clamp(min=1) + writes.abs().mT @ keys.abs()).max() > STATE_LIMIT)


@functools.cache
def _warn_of_clamping() -> None:
    log.warning(
        "Axiom's fast weights are near their limit, where its GPU kernel does not apply, so a much "
        "slower path is used. --device cpu is faster for such a model."
    )


def _settings(pending: Tensor, inner: Inner) -> dict[str, Any]:
    _, chunk, size = pending.shape
    padded = triton.next_power_of_2(size)
    warps = min(16, max(1, padded // 64))  # 64 values of the tile to a thread. Not tuned on a card.
    return {"SIZE": size, "PADDED": padded, "CHUNK": chunk, "EPS": inner.eps, "num_warps": warps}


class _Writes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        pending, *tensors, ctx.inner = arguments
        pending, inputs = pending.contiguous(), dense(*tensors)
        writes, predictions = torch.empty_like(pending), torch.empty_like(pending)
        with on_device_of(pending):
            writes_forward[(len(pending),)](
                pending, *inputs, writes, predictions, **_settings(pending, ctx.inner)
            )
        ctx.save_for_backward(writes, predictions, *inputs)
        return writes

    @staticmethod
    def backward(ctx: Any, grad_writes: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        writes, predictions, *inputs = ctx.saved_tensors
        _, targets, rates, keeps, learner = inputs
        grad_pending, *grads = (
            x if x is None else torch.empty_like(x) for x in (writes, targets, rates, keeps)
        )
        grad_learner = learner.new_empty(len(writes), len(learner))
        writes_backward[(len(writes),)](
            *(predictions, *inputs, grad_writes.contiguous(), grad_pending, *grads, grad_learner),
            **_settings(writes, ctx.inner),
            IS_CUT=ctx.inner.cut_gradient,
        )
        return grad_pending, grad_pending @ writes.mT, *grads, grad_learner.sum(0), None


@triton.jit
def _error(
    prediction: tl.tensor, target: tl.tensor, gain: tl.tensor, exists: tl.tensor,
    SIZE: tl.constexpr, EPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The centred prediction, its variance, the error and the error's size."""
    centred = tl.where(exists, prediction - tl.sum(prediction) / SIZE, 0.0)
    variance = tl.sum(centred * centred) / SIZE
    error = gain * centred * tl.rsqrt(variance + EPS) - target
    return centred, variance, error, tl.sqrt(tl.sum(error * error))


@triton.jit
def writes_forward(
    pending: tl.tensor, overlaps: tl.tensor, targets: tl.tensor, rates: tl.tensor,
    keeps: tl.tensor, learner: tl.tensor, writes: tl.tensor, predictions: tl.tensor,
    SIZE: tl.constexpr, PADDED: tl.constexpr, CHUNK: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    """`learner` holds the gain, the sharpness and the threshold. `keeps` may be None."""
    first = tl.program_id(0).to(tl.int64) * CHUNK
    rows, columns = tl.arange(0, CHUNK), tl.arange(0, PADDED)
    exists = columns < SIZE
    gain = tl.load(learner + columns, exists, 0.0)
    sharpness, threshold = tl.load(learner + SIZE), tl.load(learner + SIZE + 1)
    earlier = tl.zeros([CHUNK, PADDED], tl.float32)
    for t in range(CHUNK):
        token = first + t
        at = token * SIZE + columns
        overlap = tl.load(overlaps + token * CHUNK + rows)
        prediction = tl.load(pending + at, exists, 0.0) + tl.sum(overlap[:, None] * earlier, 0)
        target = tl.load(targets + at, exists, 0.0)
        _, variance, error, size = _error(prediction, target, gain, exists, SIZE, EPS)
        direction = -error * tl.rsqrt(variance + _ERROR_EPS)
        if keeps is not None:
            direction = target + tl.load(keeps + token) * direction
        write = tl.load(rates + token) * tl.sigmoid(sharpness * (size - threshold)) * direction
        earlier = tl.where(rows[:, None] == t, write[None, :], earlier)
        tl.store(writes + at, write, exists)
        tl.store(predictions + at, prediction, exists)


@triton.jit
def writes_backward(
    predictions: tl.tensor, overlaps: tl.tensor, targets: tl.tensor, rates: tl.tensor,
    keeps: tl.tensor, learner: tl.tensor, grad_writes: tl.tensor, grad_pending: tl.tensor,
    grad_targets: tl.tensor, grad_rates: tl.tensor, grad_keeps: tl.tensor,
    grad_learner_by_sequence: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr,
    CHUNK: tl.constexpr, EPS: tl.constexpr, IS_CUT: tl.constexpr,
) -> None:  # fmt: skip
    """With IS_CUT, no gradient flows from a prediction to the writes before it."""
    first = tl.program_id(0).to(tl.int64) * CHUNK
    rows, columns = tl.arange(0, CHUNK), tl.arange(0, PADDED)
    exists = columns < SIZE
    gain = tl.load(learner + columns, exists, 0.0)
    sharpness, threshold = tl.load(learner + SIZE), tl.load(learner + SIZE + 1)
    later = tl.zeros([CHUNK, PADDED], tl.float32)
    grad_gain, grad_sharpness, grad_threshold = tl.zeros([PADDED], tl.float32), 0.0, 0.0
    for done in range(CHUNK):
        t = CHUNK - 1 - done
        token = first + t
        at = token * SIZE + columns
        grad = tl.load(grad_writes + at, exists, 0.0)
        if not IS_CUT:
            grad += tl.sum(tl.load(overlaps + (first + rows) * CHUNK + t)[:, None] * later, 0)
        prediction = tl.load(predictions + at, exists, 0.0)
        target = tl.load(targets + at, exists, 0.0)
        centred, variance, error, size = _error(prediction, target, gain, exists, SIZE, EPS)
        norm, scale = tl.rsqrt(variance + EPS), tl.rsqrt(variance + _ERROR_EPS)
        rate, surprise = tl.load(rates + token), tl.sigmoid(sharpness * (size - threshold))
        eta, along_error = rate * surprise, scale * tl.sum(grad * error)

        # The rate, the gate and the surprise.
        if keeps is not None:
            keep = tl.load(keeps + token)
            grad_eta, grad_target = tl.sum(grad * target) - keep * along_error, eta * grad
            tl.store(grad_keeps + token, -eta * along_error)
        else:
            keep = 1.0
            grad_eta, grad_target = -along_error, tl.zeros([PADDED], tl.float32)
        tl.store(grad_rates + token, grad_eta * surprise)
        grad_logit = grad_eta * eta * (1 - surprise)
        grad_sharpness += grad_logit * (size - threshold)
        grad_threshold -= grad_logit * sharpness

        # The error, and through the norm and the spread the prediction.
        by_size = grad_logit * sharpness / tl.where(size > 0, size, 1.0)
        grad_error = by_size * error - eta * keep * scale * grad
        tl.store(grad_targets + at, grad_target - grad_error, exists)
        grad_gain += grad_error * centred * norm
        grad_normed = grad_error * gain
        by_variance = eta * keep * along_error * scale * scale
        by_variance -= norm * norm * norm * tl.sum(grad_normed * centred)
        grad = norm * (grad_normed - tl.sum(grad_normed) / SIZE) + by_variance / SIZE * centred
        grad = tl.where(exists, grad, 0.0)
        later = tl.where(rows[:, None] == t, grad[None, :], later)
        tl.store(grad_pending + at, grad, exists)
    to_learner = grad_learner_by_sequence + tl.program_id(0) * (SIZE + 2)
    tl.store(to_learner + columns, grad_gain, exists)
    tl.store(to_learner + SIZE, grad_sharpness)
    tl.store(to_learner + SIZE + 1, grad_threshold)
