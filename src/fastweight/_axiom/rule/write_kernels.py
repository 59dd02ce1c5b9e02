"""Triton kernels for the inner loop of Axiom's rule: the writes of one chunk, token by token.

A program takes one sequence. With O[t, s] how much of write s token t's key recalls,

    p = pending[t] + Σ O[t, s] u[s]        the prediction
    u[t] = η (target − keep · error / spread), or −η error / spread without a gate

The writes so far, or in the backward pass the later predictions' gradients, stay in registers.
"""

import triton
import triton.language as tl

from fastweight._axiom.rule import inner

ERROR_EPS = tl.constexpr(inner.ERROR_EPS)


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
        direction = -error * tl.rsqrt(variance + ERROR_EPS)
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
        prediction, target = (
            tl.load(predictions + at, exists, 0.0),
            tl.load(targets + at, exists, 0.0),
        )
        centred, variance, error, size = _error(prediction, target, gain, exists, SIZE, EPS)
        norm, scale = tl.rsqrt(variance + EPS), tl.rsqrt(variance + ERROR_EPS)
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
