// The cross-entropy of a row of logits. _ops/head/portable.py defines it.
#pragma once

#include <cmath>

#include "common/rows.h"

namespace fastweight {

// Returns the loss and, if asked, replaces the logits with their gradient. A negative target has no
// loss, and one past the vocabulary has a loss of NaN. `weights` has room for size + kLanes values.
template <class T>
float row_cross_entropy(T* values, Index size, Index target, bool with_gradient, float* weights) {
  if (target < 0 || target >= size) {
    std::fill_n(values, size, T{});
    return target < 0 ? 0 : NAN;
  }
  const float chosen = widen(values[target]), top = largest(values, size, chosen);
  Vec total = {};
  for_exponentials(
      size, LANES(j, n) { return load_some(values + j, n) - top; },
      [&](Index j, Index n, Vec weight) __attribute__((always_inline)) {
        store(weights + j, weight);
        total += lane_numbers() < std::uint32_t(n) ? weight : Vec{};
      });
  const float normaliser = sum(total), inverse = 1 / normaliser;
  if (with_gradient) {
    for_lanes(size, LANES(j, n) { store_some(values + j, load(weights + j) * inverse, n); });
    narrow(values + target, weights[target] * inverse - 1);
  }
  return std::log(normaliser) + (top - chosen);
}

}  // namespace fastweight
