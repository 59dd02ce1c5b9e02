// The gated delta rule for one head, over a short chunk of tokens:
//
//   error = v - forget * S'k      S = forget * S + rate * k error'      out = S'q
//
// The state S stays in the L1 cache. The forward pass keeps it only once per chunk, and the
// backward pass recomputes the states in between.
#pragma once

#include <type_traits>

#include "common/simd.h"

namespace fastweight {

constexpr int kChunk = 16;

INLINE Index count_chunks(Index length) { return (length + kChunk - 1) / kChunk; }

// The values of a chunk, or their gradients. The gradient of `forget` is by its logarithm.
template <int D>
struct alignas(64) Chunk {
  float q[kChunk][D], k[kChunk + 1][D], v[kChunk][D], error[kChunk][D], out[kChunk][D];
  float rate[kChunk], forget[kChunk];
};

template <int D>
struct alignas(64) Matrix {
  float rows[D][D];
};

struct NoPrefetch {
  void operator()(int) const {}
};

// Reads `count` tokens from states[0]. With KeepAll, states[t + 1] gets the state after token t;
// otherwise states[0] is updated in place. `prefetch_for(t)` is called once for each token: this
// loop touches no new memory, so it is the place to prefetch.
template <int D, bool KeepAll, class Prefetch = NoPrefetch>
void chunk_forward(Chunk<D>& chunk, int count, Matrix<D>* states,
                   const Prefetch& prefetch_for = {}) {
  // The columns of S do not interact, so take as many at a time as suit the registers.
  constexpr int kWide = D / kLanes >= 2 ? 2 : 1;
  for (int column = 0; column < D; column += kWide * kLanes) {
    Vec predicted[kWide] = {};
    for (int i = 0; i < D; ++i)
      for (int j = 0; j < kWide; ++j)
        predicted[j] += chunk.k[0][i] * load(&states->rows[i][column + j * kLanes]);

    for (int t = 0; t < count; ++t) {
      const Matrix<D>& before = states[KeepAll ? t : 0];
      Matrix<D>& after = states[KeepAll ? t + 1 : 0];
      const float forget = chunk.forget[t];
      if (column == 0) prefetch_for(t);
      Vec update[kWide], out[kWide] = {};
      for (int j = 0; j < kWide; ++j) {
        const Vec error = load(&chunk.v[t][column + j * kLanes]) - forget * predicted[j];
        store(&chunk.error[t][column + j * kLanes], error);
        update[j] = chunk.rate[t] * error;
        predicted[j] = Vec{};
      }
      // One pass writes the state, answers this query and looks up the next key.
#pragma GCC unroll 8
      for (int i = 0; i < D; ++i) {
        const float key = chunk.k[t][i], query = chunk.q[t][i], next_key = chunk.k[t + 1][i];
        for (int j = 0; j < kWide; ++j) {
          const Vec row = forget * load(&before.rows[i][column + j * kLanes]) + key * update[j];
          store(&after.rows[i][column + j * kLanes], row);
          out[j] += query * row;
          predicted[j] += next_key * row;
        }
      }
      for (int j = 0; j < kWide; ++j) store(&chunk.out[t][column + j * kLanes], out[j]);
    }
  }
}

// Takes `grad.out` and the gradient of the state after the chunk. Fills in the rest of `grad`, and
// leaves the gradient of the state before the chunk. `states` is from chunk_forward<D, true>.
template <int D, class Prefetch = NoPrefetch>
void chunk_backward(const Chunk<D>& chunk, int count, const Matrix<D>* states, Chunk<D>& grad,
                    Matrix<D>& grad_state, const Prefetch& prefetch_for = {}) {
  constexpr int kVectors = D / kLanes;
  for (int t = count - 1; t >= 0; --t) {
    prefetch_for(t);
    const float rate = chunk.rate[t], forget = chunk.forget[t];
    Vec grad_out[kVectors], grad_update[2][kVectors] = {};
    for (int j = 0; j < kVectors; ++j) grad_out[j] = load(&grad.out[t][j * kLanes]);
    const auto query_terms = [&](int i) __attribute__((always_inline)) {
      Vec terms = {};
      for (int j = 0; j < kVectors; ++j)
        terms += load(&states[t + 1].rows[i][j * kLanes]) * grad_out[j];
      return terms;
    };
    for (int first = 0; first < D; first += kLanes)
      store(&grad.q[t][first], sum_each(query_terms, first));

    for (int pair = 0; pair < D; pair += 2)
      for (int half = 0; half < 2; ++half) {
        const int i = pair + half;
        const float query = chunk.q[t][i], key = chunk.k[t][i];
        for (int j = 0; j < kVectors; ++j) {
          const Vec row = load(&grad_state.rows[i][j * kLanes]) + query * grad_out[j];
          store(&grad_state.rows[i][j * kLanes], row);
          grad_update[half][j] += key * row;
        }
      }

    Vec update[kVectors], grad_predicted[kVectors], grad_rate = {};
    for (int j = 0; j < kVectors; ++j) {
      const Vec error = load(&chunk.error[t][j * kLanes]);
      const Vec both = grad_update[0][j] + grad_update[1][j];
      grad_rate += both * error;
      update[j] = rate * error;
      store(&grad.v[t][j * kLanes], rate * both);
      grad_predicted[j] = -forget * (rate * both);
    }
    grad.rate[t] = sum(grad_rate);

    // Two sums rather than one per vector leave AVX2 with enough registers.
    Vec grad_forget[2] = {};
    const auto key_terms = [&](int i) __attribute__((always_inline)) {
      const float key = chunk.k[t][i];
      Vec terms = {};
      for (int j = 0; j < kVectors; ++j) {
        float* cell = &grad_state.rows[i][j * kLanes];
        const Vec before = load(&states[t].rows[i][j * kLanes]), row = load(cell);
        const Vec grad_before = forget * row + key * grad_predicted[j];
        terms += row * update[j];
        terms += before * grad_predicted[j];
        grad_forget[j % 2] += grad_before * before;
        store(cell, grad_before);
      }
      return terms;
    };
    for (int first = 0; first < D; first += kLanes)
      store(&grad.k[t][first], sum_each(key_terms, first));
    grad.forget[t] = sum(grad_forget[0] + grad_forget[1]);
  }
}

// Calls body(std::integral_constant<int, size>). The caller passes only the sizes listed here.
template <class Body>
void with_head_size(Index size, const Body& body) {
  if (size == 32) return body(std::integral_constant<int, 32>{});
  if (size == 64) return body(std::integral_constant<int, 64>{});
  if (size == 128) return body(std::integral_constant<int, 128>{});
}

}  // namespace fastweight
