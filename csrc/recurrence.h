// The gated delta rule for one head, over a short run of tokens:
//
//   error = v - forget * S'k      S = forget * S + rate * k error'      out = S'q
//
// The state S stays in the L1 cache. The forward pass keeps it only once per run, and the backward
// pass recomputes the states in between.
#pragma once

#include <type_traits>

#include "simd.h"

namespace fastweight {

constexpr int kRun = 16;

INLINE Index count_runs(Index length) { return (length + kRun - 1) / kRun; }

// The values of a run, or their gradients. The gradient of `forget` is by its logarithm.
template <int D>
struct alignas(64) Run {
  float q[kRun][D], k[kRun + 1][D], v[kRun][D], error[kRun][D], out[kRun][D];
  float rate[kRun], forget[kRun];
};

template <int D>
struct alignas(64) Matrix {
  float rows[D][D];
};

struct Nothing {
  void operator()(int) const {}
};

// Reads `count` tokens from states[0]. With KeepAll, states[t + 1] gets the state after token t;
// otherwise states[0] is updated in place. `meanwhile(t)` is called once for each token: this loop
// touches no new memory, so it is the place to prefetch.
template <int D, bool KeepAll, class Meanwhile = Nothing>
void advance(Run<D>& run, int count, Matrix<D>* states, const Meanwhile& meanwhile = {}) {
  // The columns of S do not interact, so take as many at a time as suit the registers.
  constexpr int kWide = D / kLanes >= 2 ? 2 : 1;
  for (int column = 0; column < D; column += kWide * kLanes) {
    Vec recalled[kWide] = {};
    for (int i = 0; i < D; ++i)
      for (int j = 0; j < kWide; ++j)
        recalled[j] += run.k[0][i] * load(&states->rows[i][column + j * kLanes]);

    for (int t = 0; t < count; ++t) {
      const Matrix<D>& before = states[KeepAll ? t : 0];
      Matrix<D>& after = states[KeepAll ? t + 1 : 0];
      const float forget = run.forget[t];
      if (column == 0) meanwhile(t);
      Vec update[kWide], out[kWide] = {};
      for (int j = 0; j < kWide; ++j) {
        const Vec error = load(&run.v[t][column + j * kLanes]) - forget * recalled[j];
        store(&run.error[t][column + j * kLanes], error);
        update[j] = run.rate[t] * error;
        recalled[j] = Vec{};
      }
      // One pass writes the state, answers this query and looks up the next key.
#pragma GCC unroll 8
      for (int i = 0; i < D; ++i) {
        const float key = run.k[t][i], query = run.q[t][i], next_key = run.k[t + 1][i];
        for (int j = 0; j < kWide; ++j) {
          const Vec row = forget * load(&before.rows[i][column + j * kLanes]) + key * update[j];
          store(&after.rows[i][column + j * kLanes], row);
          out[j] += query * row;
          recalled[j] += next_key * row;
        }
      }
      for (int j = 0; j < kWide; ++j) store(&run.out[t][column + j * kLanes], out[j]);
    }
  }
}

// Takes `grad.out` and the gradient of the state after the run. Fills in the rest of `grad`, and
// leaves the gradient of the state before the run. `states` is from advance<D, true>.
template <int D, class Meanwhile = Nothing>
void retreat(const Run<D>& run, int count, const Matrix<D>* states, Run<D>& grad,
             Matrix<D>& grad_state, const Meanwhile& meanwhile = {}) {
  constexpr int kVectors = D / kLanes;
  for (int t = count - 1; t >= 0; --t) {
    meanwhile(t);
    const float rate = run.rate[t], forget = run.forget[t];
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
        const float query = run.q[t][i], key = run.k[t][i];
        for (int j = 0; j < kVectors; ++j) {
          const Vec row = load(&grad_state.rows[i][j * kLanes]) + query * grad_out[j];
          store(&grad_state.rows[i][j * kLanes], row);
          grad_update[half][j] += key * row;
        }
      }

    Vec update[kVectors], grad_recalled[kVectors], grad_rate = {};
    for (int j = 0; j < kVectors; ++j) {
      const Vec error = load(&run.error[t][j * kLanes]);
      const Vec both = grad_update[0][j] + grad_update[1][j];
      grad_rate += both * error;
      update[j] = rate * error;
      store(&grad.v[t][j * kLanes], rate * both);
      grad_recalled[j] = -forget * (rate * both);
    }
    grad.rate[t] = sum(grad_rate);

    // Two sums rather than one per vector leave AVX2 with enough registers.
    Vec grad_forget[2] = {};
    const auto key_terms = [&](int i) __attribute__((always_inline)) {
      const float key = run.k[t][i];
      Vec terms = {};
      for (int j = 0; j < kVectors; ++j) {
        float* cell = &grad_state.rows[i][j * kLanes];
        const Vec before = load(&states[t].rows[i][j * kLanes]), row = load(cell);
        const Vec passed_back = forget * row + key * grad_recalled[j];
        terms += row * update[j];
        terms += before * grad_recalled[j];
        grad_forget[j % 2] += passed_back * before;
        store(cell, passed_back);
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
