// All of the TTT mixer between its two projections: convolution, SiLU, unit queries and keys,
// gates, the delta rule, the output norm and the output gate. _ops/delta_mixer/portable.py
// defines it.
//
//   projected [B, T, 4W + 2H]   q, k, v and the output gate (W = H * D each), then two logits a head
//   taps [kTaps, 3W]            the last tap meets the current token
//   gate_bias [2, H]    resets [B, T]    history [B, kTaps - 1, 3W]    state [B, H, D, D]
#include <cmath>

#include "common/kernels.h"
#include "common/recurrence.h"
#include "common/rows.h"

namespace fastweight {
namespace {

constexpr int D = 32;
constexpr int kVectors = D / kLanes;
constexpr int kTaps = 4;
constexpr int kPast = kTaps - 1;
constexpr int kPrefetched = D * D / kChunk;  // Of a checkpoint, to prefetch with each token.
constexpr float kUnitEpsilon = 1e-6f;
constexpr float kNormEpsilon = 1e-5f;

// out[t] is the dot product of a chunk's rows t.
INLINE void dot_rows(const float (*a)[D], const float (*b)[D], float* out) {
  const auto terms = [&](int t) __attribute__((always_inline)) {
    Vec some = {};
    for (int j = 0; j < D; j += kLanes) some += load(&a[t][j]) * load(&b[t][j]);
    return some;
  };
  for (int t = 0; t < kChunk; t += kLanes) store(out + t, sum_each(terms, t));
}

// The derivative of x * sigmoid(x).
INLINE Vec silu_slope(Vec x, Vec gate) { return gate * (1.0f + x * (1.0f - gate)); }

template <class T>
struct Inputs {
  Index length, heads;
  const T* projected;
  const float *taps, *gate_bias;
  const bool* resets;
  const float* history;
};

// One head of one sequence, with the intermediate values of the chunk that was read last.
template <class T>
struct Head {
  const Inputs<T>& in;
  const Index sequence, head, width, stride;
  Chunk<D> chunk = {};
  // For q, k, v and the output gate, which has no convolution.
  // Row kPast + t of `raw` is token t, after the tokens before the chunk.
  alignas(64) float raw[3][kPast + kChunk][D], convolved[4][kChunk][D], activation[4][kChunk][D];
  float inverse_norm[2][kChunk];
  int visible[kChunk];

  Head(const Inputs<T>& inputs, Index task)
      : in(inputs),
        sequence(task / inputs.heads),
        head(task % inputs.heads),
        width(inputs.heads * D),
        stride(4 * width + 2 * inputs.heads) {}

  Index token(Index t) const { return sequence * in.length + t; }
  Index channel(int part) const { return part * width + head * D; }
  Index logit(Index t, int gate) const {
    return token(t) * stride + 4 * width + gate * in.heads + head;
  }
  Index in_history(Index slot, int part) const {
    return (sequence * kPast + slot) * 3 * width + channel(part);
  }

  // How many tokens before t belong to its document, as far as the convolution reaches.
  int count_visible(Index t) const {
    int back = 0;
    while (back < kPast && (t - back < 0 || !in.resets[token(t - back)])) ++back;
    return back;
  }

  // Whether the history that this call leaves still holds the token in `slot`.
  bool keeps(int slot) const { return kPast - 1 - slot <= count_visible(in.length - 1); }

  Vec load_raw(Index t, int part, int j) const {
    return t < 0 ? load(in.history + in_history(t + kPast, part) + j)
                 : load(in.projected + token(t) * stride + channel(part) + j);
  }

  // A head's values lie a page apart from token to token, which no processor foresees.
  INLINE void prefetch_token(const T* projected, Index t) const {
    if (t < 0 || t >= in.length) return;
    for (int part = 0; part < 4; ++part) prefetch(projected + token(t) * stride + channel(part), D);
    prefetch(projected + logit(t, 0), 1);
  }

  void copy_rows(Index first, int count, int part, float (*to)[D]) const {
    const T* from = in.projected + token(first) * stride + channel(part);
    for (Index t = 0, step = stride; t < count; ++t, from += step)
      for (int j = 0; j < D; j += kLanes) store(&to[t][j], load(from + j));
  }

  int read(Index first) {
    const int count = std::min<Index>(kChunk, in.length - first);
    for (int part = 0; part < 3; ++part) {
      for (int t = -kPast; t < 0; ++t)
        for (int j = 0; j < D; j += kLanes)
          store(&raw[part][kPast + t][j], load_raw(first + t, part, j));
      copy_rows(first, count, part, raw[part] + kPast);
    }

    for (int t = 0; t < count; ++t) {
      visible[t] = count_visible(first + t);
      chunk.rate[t] = widen(in.projected[logit(first + t, 0)]) + in.gate_bias[head];
      chunk.forget[t] = widen(in.projected[logit(first + t, 1)]) + in.gate_bias[in.heads + head];
    }
    for (int t = 0; t < count; t += kLanes) {
      store(chunk.rate + t, sigmoid(load(chunk.rate + t)));
      store(chunk.forget + t, sigmoid(load(chunk.forget + t)));
    }
    for (int t = 0; t < count; ++t)
      if (visible[t] == 0) chunk.forget[t] = 0;

    activate(0, count, chunk.q);
    activate(1, count, chunk.k);
    activate(2, count, chunk.v);
    normalise(count, chunk.q, inverse_norm[0]);
    normalise(count, chunk.k, inverse_norm[1]);
    return count;
  }

  // Calls body(visible[t]), which is compiled apart for a token that sees all before it.
  template <class Body>
  INLINE void with_visible(int t, const Body& body) const {
    __builtin_expect(visible[t] == kPast, 1) ? body(kPast) : body(visible[t]);
  }

  void activate(int part, int count, float (*features)[D]) {
    for (int j = 0; j < D; j += kLanes) {
      Vec tap[kTaps];
      for (int i = 0; i < kTaps; ++i) tap[i] = load(in.taps + i * 3 * width + channel(part) + j);
      for (int t = 0; t < count; ++t) {
        Vec x = {};
        with_visible(t, [&](int reach) __attribute__((always_inline)) {
          for (int back = 0; back < kTaps; ++back)
            if (back <= reach) x += tap[kPast - back] * load(&raw[part][kPast + t - back][j]);
        });
        store(&convolved[part][t][j], x);
      }
    }
    sigmoids(count, convolved[part], activation[part]);
    for (int t = 0; t < count; ++t)
      for (int j = 0; j < D; j += kLanes)
        store(&features[t][j], load(&convolved[part][t][j]) * load(&activation[part][t][j]));
  }

  static void sigmoids(int count, const float (*from)[D], float (*to)[D]) {
    for_exponentials(
        count * D, LANES(j, n) { return -load_some(&from[0][0] + j, n); },
        [&](Index j, Index, Vec x) { store(&to[0][0] + j, 1.0f / (1.0f + x)); });
  }

  static void normalise(int count, float (*features)[D], float* inverse) {
    dot_rows(features, features, inverse);
    for (int t = 0; t < kChunk; ++t) inverse[t] = 1 / std::sqrt(inverse[t] + kUnitEpsilon);
    for (int t = 0; t < count; ++t)
      for (int j = 0; j < D; j += kLanes) store(&features[t][j], inverse[t] * load(&features[t][j]));
  }

  // Also finds the output gate's values, and their sigmoids.
  void read_output_gate(Index first, int count, float* inverse_rms) {
    copy_rows(first, count, 3, convolved[3]);
    sigmoids(count, convolved[3], activation[3]);
    dot_rows(chunk.out, chunk.out, inverse_rms);
    for (int t = 0; t < kChunk; ++t) inverse_rms[t] = 1 / std::sqrt(inverse_rms[t] / D + kNormEpsilon);
  }
};

template <class T>
void forward(const Inputs<T>& in, Index task, const float* state, T* out, float* new_history,
             float* new_state, float* checkpoints) {
  Head<T> h(in, task);
  Matrix<D> current;
  std::memcpy(&current, state + task * D * D, sizeof current);
  const Index chunks = count_chunks(in.length);
  for (Index c = 0; c < chunks; ++c) {
    if (checkpoints)
      std::memcpy(checkpoints + (task * chunks + c) * D * D, &current, sizeof current);
    const int count = h.read(c * kChunk);
    chunk_forward<D, false>(h.chunk, count, &current, [&](int t) {
      h.prefetch_token(in.projected, (c + 1) * kChunk + t);
      prefetch(out + h.token(c * kChunk + t) * h.width + h.channel(0), D);
      if (checkpoints && c + 1 < chunks)
        prefetch(checkpoints + (task * chunks + c + 1) * D * D + t * kPrefetched, kPrefetched);
    });
    float inverse_rms[kChunk];
    h.read_output_gate(c * kChunk, count, inverse_rms);
    for (int t = 0; t < count; ++t)
      for (int j = 0; j < D; j += kLanes) {
        const Vec x = load(&h.convolved[3][t][j]), gate = load(&h.activation[3][t][j]);
        store(out + h.token(c * kChunk + t) * h.width + h.channel(0) + j,
              inverse_rms[t] * load(&h.chunk.out[t][j]) * x * gate);
      }
  }
  std::memcpy(new_state + task * D * D, &current, sizeof current);
  for (int slot = 0; slot < kPast; ++slot)
    for (int part = 0; part < 3; ++part)
      for (int j = 0; j < D; j += kLanes)
        store(new_history + h.in_history(slot, part) + j,
              h.keeps(slot) ? h.load_raw(in.length - kPast + slot, part, j) : Vec{});
}

// `history` and `state` come in for the final ones and go out for the initial ones.
// `taps` [B, kTaps, 3W] and `gate_bias` [B, 2, H] are per sequence, and the caller sums them.
template <class T>
struct Gradients {
  const T* out;
  float *history, *state;
  T* projected;
  float *taps, *gate_bias;
};

template <class T>
struct HeadGradient {
  Head<T> h;
  const Gradients<T>& grads;
  Chunk<D> grad = {};
  // What later tokens have passed back to the kPast tokens before the chunk that was done last.
  Vec pending[3][kVectors][kPast];
  Vec taps[3][kVectors][kTaps] = {};
  float gate_bias[2] = {};

  HeadGradient(const Inputs<T>& in, const Gradients<T>& gradients, Index task)
      : h(in, task), grads(gradients) {
    for (int part = 0; part < 3; ++part)
      for (int j = 0; j < kVectors; ++j)
        for (int slot = 0; slot < kPast; ++slot)
          pending[part][j][slot] =
              h.keeps(slot) ? load(grads.history + h.in_history(slot, part) + j * kLanes) : Vec{};
  }

  T* projected(Index t, int part) const {
    return grads.projected + h.token(t) * h.stride + h.channel(part);
  }

  void output_backward(Index first, int count) {
    float inverse_rms[kChunk];
    h.read_output_gate(first, count, inverse_rms);
    for (int t = 0; t < count; ++t)
      for (int j = 0; j < D; j += kLanes) {
        const Vec x = load(&h.convolved[3][t][j]), gate = load(&h.activation[3][t][j]);
        const Vec upstream = load(grads.out + h.token(first + t) * h.width + h.channel(0) + j);
        const Vec normed = inverse_rms[t] * load(&h.chunk.out[t][j]);
        store(projected(first + t, 3) + j, upstream * normed * silu_slope(x, gate));
        store(&grad.out[t][j], upstream * x * gate);
        store(&h.chunk.out[t][j], normed);
      }
    norm_backward(count, h.chunk.out, inverse_rms, 1.0f / D, grad.out);
  }

  static void norm_backward(int count, const float (*normed)[D], const float* inverse, float weight,
                            float (*gradient)[D]) {
    float projection[kChunk];
    dot_rows(normed, gradient, projection);
    for (int t = 0; t < count; ++t)
      for (int j = 0; j < D; j += kLanes)
        store(&gradient[t][j],
              inverse[t] * (load(&gradient[t][j]) - weight * projection[t] * load(&normed[t][j])));
  }

  void gates_backward(Index first, int count) {
    for (int t = 0; t < count; ++t) {
      const float logits[2] = {grad.rate[t] * h.chunk.rate[t] * (1 - h.chunk.rate[t]),
                               grad.forget[t] * (1 - h.chunk.forget[t])};
      for (int gate = 0; gate < 2; ++gate) {
        narrow(grads.projected + h.logit(first + t, gate), logits[gate]);
        gate_bias[gate] += logits[gate];
      }
    }
  }

  void convolution_backward(int part, Index first, int count, const float (*gradient)[D]) {
    T* const out = projected(first, part);
    const Index stride = h.stride;
    for (int j = 0; j < kVectors; ++j) {
      const int lane = j * kLanes;
      // window[i] is the gradient of token t - kPast + i, which is complete once t is done.
      Vec tap[kTaps], tap_grad[kTaps] = {}, window[kTaps] = {};
      for (int i = 0; i < kTaps; ++i)
        tap[i] = load(h.in.taps + i * 3 * h.width + h.channel(part) + lane);
      for (int i = 0; i < kPast; ++i) window[i] = pending[part][j][i];
      for (int t = count - 1; t >= 0; --t) {
        for (int i = kPast; i > 0; --i) window[i] = window[i - 1];
        window[0] = Vec{};
        const Vec upstream =
            load(&gradient[t][lane]) *
            silu_slope(load(&h.convolved[part][t][lane]), load(&h.activation[part][t][lane]));
        h.with_visible(t, [&](int reach) __attribute__((always_inline)) {
          for (int i = 0; i < kTaps; ++i)
            if (kPast - i <= reach) {
              window[i] += upstream * tap[i];
              tap_grad[i] += upstream * load(&h.raw[part][t + i][lane]);
            }
        });
        store(out + t * stride + lane, window[kPast]);
      }
      for (int i = 0; i < kPast; ++i) pending[part][j][i] = window[i];
      for (int i = 0; i < kTaps; ++i) taps[part][j][i] += tap_grad[i];
    }
  }

  void write_totals() const {
    for (int part = 0; part < 3; ++part)
      for (int j = 0; j < kVectors; ++j) {
        for (int slot = 0; slot < kPast; ++slot)
          store(grads.history + h.in_history(slot, part) + j * kLanes, pending[part][j][slot]);
        for (int i = 0; i < kTaps; ++i)
          store(grads.taps + (h.sequence * kTaps + i) * 3 * h.width + h.channel(part) + j * kLanes,
                taps[part][j][i]);
      }
    for (int gate = 0; gate < 2; ++gate)
      grads.gate_bias[(h.sequence * 2 + gate) * h.in.heads + h.head] = gate_bias[gate];
  }
};

template <class T>
void backward(const Inputs<T>& in, Index task, const float* checkpoints, const Gradients<T>& grads) {
  HeadGradient<T> g(in, grads, task);
  Matrix<D> states[kChunk + 1], grad_state;
  std::memcpy(&grad_state, grads.state + task * D * D, sizeof grad_state);
  const Index chunks = count_chunks(in.length);
  for (Index c = chunks - 1; c >= 0; --c) {
    const Index first = c * kChunk;
    std::memcpy(&states[0], checkpoints + (task * chunks + c) * D * D, sizeof states[0]);
    const int count = g.h.read(first);
    chunk_forward<D, true>(g.h.chunk, count, states, [&](int t) {
      g.h.prefetch_token(grads.projected, first + t);
      prefetch(grads.out + g.h.token(first + t) * g.h.width + g.h.channel(0), D);
    });
    g.output_backward(first, count);
    chunk_backward<D>(g.h.chunk, count, states, g.grad, grad_state, [&](int t) {
      g.h.prefetch_token(in.projected, first - kChunk + t);
      if (c > 0)
        prefetch(checkpoints + (task * chunks + c - 1) * D * D + t * kPrefetched, kPrefetched);
    });
    g.gates_backward(first, count);
    g.norm_backward(count, g.h.chunk.q, g.h.inverse_norm[0], 1, g.grad.q);
    g.norm_backward(count, g.h.chunk.k, g.h.inverse_norm[1], 1, g.grad.k);
    g.convolution_backward(0, first, count, g.grad.q);
    g.convolution_backward(1, first, count, g.grad.k);
    g.convolution_backward(2, first, count, g.grad.v);
  }
  std::memcpy(grads.state + task * D * D, &grad_state, sizeof grad_state);
  g.write_totals();
}

}  // namespace

// `checkpoints` [B, H, chunks, D, D] may be null when no backward pass will follow.
EXPORT void mixer_forward(Index threads, Index is_bfloat16, Index batch, Index length, Index heads,
                          const void* projected, const float* taps, const float* gate_bias,
                          const bool* resets, const float* history, const float* state, void* out,
                          float* new_history, float* new_state, float* checkpoints) {
  with_storage(is_bfloat16, [&](auto zero) {
    using T = decltype(zero);
    const Inputs<T> in{length, heads, (const T*)projected, taps, gate_bias, resets, history};
    parallel_for(batch * heads, threads, [&](Index task) {
      forward(in, task, state, (T*)out, new_history, new_state, checkpoints);
    });
  });
}

EXPORT void mixer_backward(Index threads, Index is_bfloat16, Index batch, Index length, Index heads,
                           const void* projected, const float* taps, const float* gate_bias,
                           const bool* resets, const float* history, const float* checkpoints,
                           const void* grad_out, float* grad_history, float* grad_state,
                           void* grad_projected, float* grad_taps, float* grad_gate_bias) {
  with_storage(is_bfloat16, [&](auto zero) {
    using T = decltype(zero);
    const Inputs<T> in{length, heads, (const T*)projected, taps, gate_bias, resets, history};
    const Gradients<T> grads{(const T*)grad_out, grad_history, grad_state,
                             (T*)grad_projected, grad_taps,    grad_gate_bias};
    parallel_for(batch * heads, threads, [&](Index task) { backward(in, task, checkpoints, grads); });
  });
}

}  // namespace fastweight
