"""Triton kernels for the delta mixer's gates, its update rule, and its gated output norm.

A program takes one head of one sequence through all its chunks, with the state S in registers.
Within a chunk, with D[i, j] what is left at token i of a write at token j, `from_start` (a) what
is left of S, and `to_end` (e) what is left of each write after the last token:

    U  = (I + strictly_lower(β KKᵀ ⊙ D))⁻¹ β (V − a KS)     the writes
    O  = a QS + (QKᵀ ⊙ D) U                                 the outputs
    S' = a[-1] S + (e K)ᵀ U
"""

import triton
import triton.language as tl

from fastweight._ops.delta_mixer import portable
from fastweight._ops.triton_math import dot, inverse_rms

SIZE = tl.constexpr(portable.HEAD_SIZE)
NORM_EPSILON = tl.constexpr(portable.NORM_EPSILON)
# D comes from differences of running sums, which a huge term would rob of their precision.
LOG_FORGET_FLOOR = tl.constexpr(-30.0)


@triton.jit
def _gates(
    logits: tl.tensor, bias: tl.tensor, resets: tl.tensor, exists: tl.tensor, HEADS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """β, the forget logit and the resets. Padding neither writes nor forgets."""
    rate = tl.load(logits, exists, 0.0).to(tl.float32) + tl.load(bias)
    forget = tl.load(logits + HEADS, exists, 0.0).to(tl.float32) + tl.load(bias + HEADS)
    return tl.where(exists, tl.sigmoid(rate), 0.0), forget, tl.load(resets, exists, 0) != 0


@triton.jit
def _decays(
    forget: tl.tensor, is_reset: tl.tensor, exists: tl.tensor, CHUNK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """D, a, e and a[-1]. Each is exactly zero across a reset."""
    rows = tl.arange(0, CHUNK)
    log_forget = tl.minimum(forget, 0.0) - tl.log(1 + tl.exp(-tl.abs(forget)))
    log_forget = tl.where(exists & ~is_reset, tl.maximum(log_forget, LOG_FORGET_FLOOR), 0.0)
    running, total = tl.cumsum(log_forget, 0), tl.sum(log_forget, 0)
    resets_so_far, all_resets = tl.cumsum(is_reset.to(tl.int32), 0), tl.sum(is_reset.to(tl.int32))
    reaches = (rows[:, None] >= rows) & (resets_so_far[:, None] == resets_so_far)
    decay = tl.exp(tl.where(reaches, running[:, None] - running, -float("inf")))
    from_start = tl.where(resets_so_far == 0, tl.exp(running), 0.0)
    to_end = tl.where(resets_so_far == all_resets, tl.exp(total - running), 0.0)
    kept = tl.where(all_resets == 0, tl.exp(total), 0.0)
    return decay, from_start[:, None], to_end[:, None], kept


@triton.jit
def _invert(overlap: tl.tensor, CHUNK: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """(I + the strictly lower part of `overlap`)⁻¹, by doubling the inverted diagonal blocks.

    A power series would need as many products, but its terms explode when keys repeat. Here no
    entry exceeds 1, so float16 serves, with three more bits than bfloat16.
    """
    OPERAND: tl.constexpr = tl.float32 if TYPE.is_fp32() else tl.float16
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = tl.where(rows > columns, rows ^ columns, 0)
    inverse = tl.where(rows == columns, 1.0, tl.where(apart == 1, -overlap, 0.0))
    for level in tl.static_range(1, CHUNK.bit_length() - 1):
        joining = tl.where(apart >> level == 1, overlap, 0.0)
        inverse -= dot(dot(inverse, joining, OPERAND), inverse, OPERAND)
    return inverse


@triton.jit
def _tile(
    base: tl.tensor, index: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to one of the matrices that lie side by side at `base`."""
    start = base + index * ROWS * COLUMNS
    return start + (tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS))


@triton.jit(do_not_specialize=["length"])
def rule_forward(
    projected: tl.tensor, qkv: tl.tensor, gate_bias: tl.tensor, resets: tl.tensor,
    first_state: tl.tensor, out: tl.tensor, last_state: tl.tensor, starts: tl.tensor,
    inverses: tl.tensor, all_writes: tl.tensor, length: tl.tensor, HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Each chunk's S, inverse and U are kept for the backward pass, unless `starts` is None."""
    TYPE: tl.constexpr = qkv.dtype.element_ty
    WIDTH: tl.constexpr = HEADS * SIZE
    ROW: tl.constexpr = 4 * WIDTH + 2 * HEADS
    own = tl.program_id(0).to(tl.int64)
    sequence, head = own // HEADS, tl.program_id(0) % HEADS
    rows, channels = tl.arange(0, CHUNK), head * SIZE + tl.arange(0, SIZE)
    state = tl.load(_tile(first_state, own, SIZE, SIZE))
    chunks = tl.cdiv(length, CHUNK)
    for chunk in range(chunks):
        first, exists = sequence * length + chunk * CHUNK, chunk * CHUNK + rows < length
        in_qkv = qkv + first * 3 * WIDTH + (rows[:, None] * 3 * WIDTH + channels)
        q = tl.load(in_qkv, exists[:, None], 0.0)
        k = tl.load(in_qkv + WIDTH, exists[:, None], 0.0)
        v = tl.load(in_qkv + 2 * WIDTH, exists[:, None], 0.0)
        in_gate = projected + first * ROW + 3 * WIDTH + (rows[:, None] * ROW + channels)
        gate = tl.load(in_gate, exists[:, None], 0.0).to(tl.float32)
        logits = projected + first * ROW + 4 * WIDTH + head + rows * ROW
        rate, forget, is_reset = _gates(
            logits, gate_bias + head, resets + first + rows, exists, HEADS
        )
        decay, from_start, to_end, kept = _decays(forget, is_reset, exists, CHUNK)

        inverse = _invert(rate[:, None] * dot(k, k.T, TYPE) * decay, CHUNK, TYPE)
        writes = dot(inverse, rate[:, None] * (v - from_start * dot(k, state, TYPE)), TYPE)
        read = from_start * dot(q, state, TYPE) + dot(dot(q, k.T, TYPE) * decay, writes, TYPE)
        y = read * inverse_rms(read, SIZE, NORM_EPSILON) * gate * tl.sigmoid(gate)
        tl.store(out + first * WIDTH + (rows[:, None] * WIDTH + channels), y, exists[:, None])
        if starts is not None:
            tl.store(_tile(starts, own * chunks + chunk, SIZE, SIZE), state)
            tl.store(_tile(inverses, own * chunks + chunk, CHUNK, CHUNK), inverse)
            tl.store(_tile(all_writes, own * chunks + chunk, CHUNK, SIZE), writes)
        state = kept * state + dot(k.T, to_end * writes, TYPE)
    tl.store(_tile(last_state, own, SIZE, SIZE), state)


@triton.jit(do_not_specialize=["length"])
def rule_backward(
    projected: tl.tensor, qkv: tl.tensor, gate_bias: tl.tensor, resets: tl.tensor,
    starts: tl.tensor, inverses: tl.tensor, all_writes: tl.tensor, grad_out: tl.tensor,
    grad_last_state: tl.tensor, grad_projected: tl.tensor, grad_qkv: tl.tensor,
    grad_first_state: tl.tensor, grad_bias_by_sequence: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Of `grad_projected`, it fills the columns of the output gate and the logits."""
    TYPE: tl.constexpr = qkv.dtype.element_ty
    WIDTH: tl.constexpr = HEADS * SIZE
    ROW: tl.constexpr = 4 * WIDTH + 2 * HEADS
    own = tl.program_id(0).to(tl.int64)
    sequence, head = own // HEADS, tl.program_id(0) % HEADS
    rows, channels = tl.arange(0, CHUNK), head * SIZE + tl.arange(0, SIZE)
    grad_state = tl.load(_tile(grad_last_state, own, SIZE, SIZE))
    grad_rate_bias, grad_forget_bias = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    chunks = tl.cdiv(length, CHUNK)
    for done in range(chunks):
        chunk = chunks - 1 - done
        first, exists = sequence * length + chunk * CHUNK, chunk * CHUNK + rows < length
        in_qkv = first * 3 * WIDTH + (rows[:, None] * 3 * WIDTH + channels)
        in_gate = first * ROW + 3 * WIDTH + (rows[:, None] * ROW + channels)
        in_logits = first * ROW + 4 * WIDTH + head + rows * ROW
        q = tl.load(qkv + in_qkv, exists[:, None], 0.0)
        k = tl.load(qkv + WIDTH + in_qkv, exists[:, None], 0.0)
        state = tl.load(_tile(starts, own * chunks + chunk, SIZE, SIZE))
        inverse = tl.load(_tile(inverses, own * chunks + chunk, CHUNK, CHUNK))
        writes = tl.load(_tile(all_writes, own * chunks + chunk, CHUNK, SIZE))
        rate, forget, is_reset = _gates(
            projected + in_logits, gate_bias + head, resets + first + rows, exists, HEADS
        )
        decay, from_start, to_end, kept = _decays(forget, is_reset, exists, CHUNK)

        # The gate and the norm.
        scores = dot(q, k.T, TYPE) * decay
        recalled = from_start * dot(q, state, TYPE)
        read = recalled + dot(scores, writes, TYPE)
        scale = inverse_rms(read, SIZE, NORM_EPSILON)
        normed = read * scale
        gate = tl.load(projected + in_gate, exists[:, None], 0.0).to(tl.float32)
        in_out = grad_out + first * WIDTH + (rows[:, None] * WIDTH + channels)
        grad = tl.load(in_out, exists[:, None], 0.0).to(tl.float32) * tl.sigmoid(gate)
        grad_gate = grad * normed * (1 + gate * (1 - tl.sigmoid(gate)))
        tl.store(grad_projected + in_gate, grad_gate, exists[:, None])
        grad *= gate
        grad_read = scale * (grad - normed * (tl.sum(grad * normed, 1, keep_dims=True) / SIZE))

        # The writes, and what they were solved from.
        through_state = to_end * dot(k, grad_state, TYPE)
        grad_writes = dot(scores.to(TYPE).T, grad_read, TYPE) + through_state
        grad_wanted = dot(inverse.T, grad_writes, TYPE)
        grad_v = rate[:, None] * grad_wanted
        tl.store(grad_qkv + 2 * WIDTH + in_qkv, grad_v, exists[:, None])
        grad_rate = (1 - rate) * tl.sum(grad_wanted * writes, 1)

        # The queries and keys.
        grad_scores = dot(grad_read, writes.T, TYPE)
        grad_qk = grad_scores * decay
        grad_kk = tl.where(rows[:, None] > rows, -dot(grad_v, writes.T, TYPE) * decay, 0.0)
        grad_q = from_start * dot(grad_read, state.T, TYPE) + dot(grad_qk, k, TYPE)
        tl.store(grad_qkv + in_qkv, grad_q, exists[:, None])
        as_lookup = -from_start * dot(grad_v, state.T, TYPE)
        grad_k = as_lookup + to_end * dot(writes, grad_state.to(TYPE).T, TYPE)
        grad_k += dot(grad_qk.to(TYPE).T, q, TYPE)
        grad_k += dot(grad_kk, k, TYPE) + dot(grad_kk.to(TYPE).T, k, TYPE)
        tl.store(grad_qkv + WIDTH + in_qkv, grad_k, exists[:, None])

        # A forget gate scales whatever passes its token: from S or an earlier write, to a later
        # token or S'. Rows and columns of one matrix are summed, so that the rest cancels exactly.
        by_pair = grad_scores * scores + grad_kk * dot(k, k.T, TYPE)
        leaving = tl.sum(through_state * writes, 1)
        arriving = tl.sum(grad_read * recalled + as_lookup * k, 1) + tl.sum(by_pair, 1)
        passing = tl.sum(leaving) + kept * tl.sum(grad_state * state)
        grad_forget = tl.cumsum(arriving - tl.sum(by_pair, 0) - leaving, 0, reverse=True) + passing
        grad_forget = tl.where(exists & ~is_reset, grad_forget * tl.sigmoid(-forget), 0.0)
        tl.store(grad_projected + in_logits, grad_rate, exists)
        tl.store(grad_projected + HEADS + in_logits, grad_forget, exists)
        grad_rate_bias += grad_rate
        grad_forget_bias += grad_forget

        grad_state = kept * grad_state + dot(q.T, from_start * grad_read, TYPE)
        grad_state -= dot(k.T, from_start * grad_v, TYPE)
    tl.store(_tile(grad_first_state, own, SIZE, SIZE), grad_state)
    to_bias = grad_bias_by_sequence + sequence * 2 * HEADS + head
    tl.store(to_bias, tl.sum(grad_rate_bias))
    tl.store(to_bias + HEADS, tl.sum(grad_forget_bias))
