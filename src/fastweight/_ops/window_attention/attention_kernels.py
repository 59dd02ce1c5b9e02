"""Triton kernels for attention from an empty cache, after FlashAttention-2 (Dao, 2023).

Query i sees the keys from `first_key[i]` to i, and key j is seen by the queries from j to before
`query_stop[j]`. The gradients of queries and of keys have a kernel each, so that no sum needs an
atomic add and every run gives the same bits. Heads of SIZE channels are padded to PADDED.
"""

import triton
import triton.language as tl

from fastweight._ops.triton_math import dot, inverse_rms
from fastweight._ops.window_attention import portable

NORM_EPSILON = tl.constexpr(portable.NORM_EPSILON)
LOG2_E = tl.constexpr(1.4426950408889634)
QUERY, KEY, VALUE, GATE = (tl.constexpr(part) for part in range(4))


@triton.jit
def _place(length: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The first token of this program's sequence, its head, and the first of its rows."""
    blocks = tl.cdiv(length, ROWS)
    own = tl.program_id(0) // blocks
    return (own // HEADS).to(tl.int64) * length, own % HEADS, tl.program_id(0) % blocks * ROWS


@triton.jit
def _slots(
    origin: tl.tensor, rows: tl.tensor, length: tl.tensor, head: tl.tensor, PART: tl.constexpr,
    PARTS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Offsets and their mask, for some tokens of a tensor [B, T, PARTS, HEADS, SIZE]."""
    columns = tl.arange(0, PADDED)
    at = ((origin + rows[:, None]) * PARTS + PART) * (HEADS * SIZE) + (head * SIZE + columns)
    return at, (rows[:, None] < length) & (columns < SIZE)


@triton.jit
def _load(
    base: tl.tensor, origin: tl.tensor, rows: tl.tensor, length: tl.tensor, head: tl.tensor,
    PART: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    at, exists = _slots(origin, rows, length, head, PART, PARTS, HEADS, SIZE, PADDED)
    return tl.load(base + at, exists, 0.0)


@triton.jit
def _store(
    x: tl.tensor, base: tl.tensor, origin: tl.tensor, rows: tl.tensor, length: tl.tensor,
    head: tl.tensor, PART: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    at, exists = _slots(origin, rows, length, head, PART, PARTS, HEADS, SIZE, x.shape[1])
    tl.store(base + at, x, exists)


@triton.jit
def _rotate(
    x: tl.tensor, turns: tl.tensor, rows: tl.tensor, length: tl.tensor, SIGN: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pairs: tl.constexpr = (x.shape[0], x.shape[1] // 2, 2)
    cos, sin = _load(turns, 0, rows, length, 0, 0, 1, 1, SIZE, x.shape[1]).reshape(pairs).split()
    real, imaginary = x.reshape(pairs).split()
    sin *= SIGN
    return tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos).reshape(x.shape)


@triton.jit
def _normalise(x: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    x = x.to(tl.float32)
    scale = inverse_rms(x, SIZE, NORM_EPSILON)
    return x * scale, scale


@triton.jit
def _through_norm(
    grad: tl.tensor, normed: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return scale * (grad - normed * (tl.sum(grad * normed, 1, keep_dims=True) / SIZE))


@triton.jit
def _gain(
    query_gain: tl.tensor, head: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    columns = tl.arange(0, PADDED)
    return tl.load(query_gain + head * SIZE + columns, columns < SIZE, 0.0)


@triton.jit(do_not_specialize=["length"])
def rotate_queries_and_keys(
    projected: tl.tensor, query_gain: tl.tensor, turns: tl.tensor, qk: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    origin, head, start = _place(length, HEADS, ROWS)
    rows = start + tl.arange(0, ROWS)
    for part in tl.static_range(2):
        x = _load(projected, origin, rows, length, head, part, 4, HEADS, SIZE, PADDED)
        x, _ = _normalise(x, SIZE)
        if part == QUERY:
            x *= _gain(query_gain, head, SIZE, PADDED)
        x = _rotate(x, turns, rows, length, 1, SIZE)
        _store(x, qk, origin, rows, length, head, part, 2, HEADS, SIZE)


@triton.jit(do_not_specialize=["length"])
def attention_forward(
    projected: tl.tensor, qk: tl.tensor, first_key: tl.tensor, out: tl.tensor, attended: tl.tensor,
    log_totals: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    TYPE: tl.constexpr = qk.dtype.element_ty
    SCALE: tl.constexpr = LOG2_E * SIZE**-0.5
    origin, head, start = _place(length, HEADS, ROWS)
    rows = start + tl.arange(0, ROWS)
    q = _load(qk, origin, rows, length, head, QUERY, 2, HEADS, SIZE, PADDED)
    first = tl.load(first_key + origin + tl.minimum(rows, length - 1))
    # A finite floor, since a row may see none of the first keys that its block does.
    highest, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    for step in range(tl.min(first) // STEP * STEP, tl.minimum(start + ROWS, length), STEP):
        keys = step + tl.arange(0, STEP)
        k = _load(qk, origin, keys, length, head, KEY, 2, HEADS, SIZE, PADDED)
        v = _load(projected, origin, keys, length, head, VALUE, 4, HEADS, SIZE, PADDED)
        is_seen = (first[:, None] <= keys) & (keys <= rows[:, None])
        scores = tl.where(is_seen, dot(q, k.T, TYPE), -float("inf"))
        before, highest = highest, tl.maximum(highest, tl.max(scores, 1) * SCALE)
        weights, kept = tl.exp2(scores * SCALE - highest[:, None]), tl.exp2(before - highest)
        total = total * kept + tl.sum(weights, 1)
        mixed = mixed * kept[:, None] + dot(weights, v, TYPE)
    mixed /= total[:, None]
    gate = _load(projected, origin, rows, length, head, GATE, 4, HEADS, SIZE, PADDED).to(tl.float32)
    _store(mixed * gate * tl.sigmoid(gate), out, origin, rows, length, head, 0, 1, HEADS, SIZE)
    _store(mixed, attended, origin, rows, length, head, 0, 1, HEADS, SIZE)
    by_row = origin * HEADS + head * length + rows
    tl.store(log_totals + by_row, highest + tl.log2(total), rows < length)


@triton.jit(do_not_specialize=["length"])
def attention_backward_queries(
    projected: tl.tensor, query_gain: tl.tensor, turns: tl.tensor, qk: tl.tensor,
    first_key: tl.tensor, attended: tl.tensor, log_totals: tl.tensor, grad_out: tl.tensor,
    grad_projected: tl.tensor, grad_gain_by_program: tl.tensor, grad_attended: tl.tensor,
    mean_grads: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also the gate's gradient, and `grad_attended` and `mean_grads` for the keys' kernel."""
    TYPE: tl.constexpr = qk.dtype.element_ty
    SCALE: tl.constexpr = LOG2_E * SIZE**-0.5
    origin, head, start = _place(length, HEADS, ROWS)
    rows = start + tl.arange(0, ROWS)
    by_row = origin * HEADS + head * length + rows
    mixed = _load(attended, origin, rows, length, head, 0, 1, HEADS, SIZE, PADDED).to(tl.float32)
    gate = _load(projected, origin, rows, length, head, GATE, 4, HEADS, SIZE, PADDED).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    grad = sigmoid * _load(grad_out, origin, rows, length, head, 0, 1, HEADS, SIZE, PADDED)
    grad_gate = grad * mixed * (1 + gate * (1 - sigmoid))
    _store(grad_gate, grad_projected, origin, rows, length, head, GATE, 4, HEADS, SIZE)
    grad = (grad * gate).to(TYPE)
    mean_grad = tl.sum(grad * mixed, 1)
    _store(grad, grad_attended, origin, rows, length, head, 0, 1, HEADS, SIZE)
    tl.store(mean_grads + by_row, mean_grad, rows < length)

    q = _load(qk, origin, rows, length, head, QUERY, 2, HEADS, SIZE, PADDED)
    first = tl.load(first_key + origin + tl.minimum(rows, length - 1))
    log_total = tl.load(log_totals + by_row, rows < length, 0.0)
    grad_q = tl.zeros([ROWS, PADDED], tl.float32)
    for step in range(tl.min(first) // STEP * STEP, tl.minimum(start + ROWS, length), STEP):
        keys = step + tl.arange(0, STEP)
        k = _load(qk, origin, keys, length, head, KEY, 2, HEADS, SIZE, PADDED)
        v = _load(projected, origin, keys, length, head, VALUE, 4, HEADS, SIZE, PADDED)
        is_seen = (first[:, None] <= keys) & (keys <= rows[:, None])
        weights = tl.where(is_seen, tl.exp2(dot(q, k.T, TYPE) * SCALE - log_total[:, None]), 0.0)
        grad_q += dot(weights * (dot(grad, v.T, TYPE) - mean_grad[:, None]), k, TYPE)

    grad_q = _rotate(grad_q * SIZE**-0.5, turns, rows, length, -1, SIZE)
    raw = _load(projected, origin, rows, length, head, QUERY, 4, HEADS, SIZE, PADDED)
    normed, scale = _normalise(raw, SIZE)
    to_gain = grad_gain_by_program + tl.program_id(0).to(tl.int64) * PADDED + tl.arange(0, PADDED)
    tl.store(to_gain, tl.sum(grad_q * normed, 0))
    grad_q = _through_norm(grad_q * _gain(query_gain, head, SIZE, PADDED), normed, scale, SIZE)
    _store(grad_q, grad_projected, origin, rows, length, head, QUERY, 4, HEADS, SIZE)


@triton.jit(do_not_specialize=["length"])
def attention_backward_keys(
    projected: tl.tensor, turns: tl.tensor, qk: tl.tensor, query_stop: tl.tensor,
    log_totals: tl.tensor, grad_attended: tl.tensor, mean_grads: tl.tensor,
    grad_projected: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    TYPE: tl.constexpr = qk.dtype.element_ty
    SCALE: tl.constexpr = LOG2_E * SIZE**-0.5
    origin, head, start = _place(length, HEADS, ROWS)
    rows = start + tl.arange(0, ROWS)
    k = _load(qk, origin, rows, length, head, KEY, 2, HEADS, SIZE, PADDED)
    v = _load(projected, origin, rows, length, head, VALUE, 4, HEADS, SIZE, PADDED)
    stop = tl.load(query_stop + origin + rows, rows < length, 0)
    grad_k, grad_v = tl.zeros([ROWS, PADDED], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)
    for step in range(start, tl.max(stop), STEP):
        queries = step + tl.arange(0, STEP)
        q = _load(qk, origin, queries, length, head, QUERY, 2, HEADS, SIZE, PADDED)
        grad = _load(grad_attended, origin, queries, length, head, 0, 1, HEADS, SIZE, PADDED)
        by_query = origin * HEADS + head * length + queries
        log_total = tl.load(log_totals + by_query, queries < length, 0.0)
        mean_grad = tl.load(mean_grads + by_query, queries < length, 0.0)
        is_seen = (rows[:, None] <= queries) & (queries < stop[:, None])
        weights = tl.where(is_seen, tl.exp2(dot(k, q.T, TYPE) * SCALE - log_total), 0.0)
        grad_v += dot(weights, grad, TYPE)
        grad_k += dot(weights * (dot(v, grad.T, TYPE) - mean_grad), q, TYPE)
    _store(grad_v, grad_projected, origin, rows, length, head, VALUE, 4, HEADS, SIZE)

    grad_k = _rotate(grad_k * SIZE**-0.5, turns, rows, length, -1, SIZE)
    raw = _load(projected, origin, rows, length, head, KEY, 4, HEADS, SIZE, PADDED)
    normed, scale = _normalise(raw, SIZE)
    grad_k = _through_norm(grad_k, normed, scale, SIZE)
    _store(grad_k, grad_projected, origin, rows, length, head, KEY, 4, HEADS, SIZE)
