// The cross-entropy of rows of logits. _ops/head/portable.py defines it.
#include <cmath>

#include "common/rows.h"

namespace fastweight {

// Writes each row's loss and, if asked, replaces its logits with their gradient.
// A negative target has no loss, and one past the vocabulary has a loss of NaN.
EXPORT void cross_entropy(Index threads, Index is_bfloat16, Index rows, Index size,
                          Index with_gradient, const Index* targets, void* logits, float* losses) {
  with_storage(is_bfloat16, [&](auto zero) {
    const Index parts = std::min(rows, threads);
    parallel_for(parts, threads, [&](Index part) {
      std::vector<float> weights(size + kLanes);
      for (Index row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
        auto* values = (decltype(zero)*)logits + row * size;
        const Index target = targets[row];
        if (target < 0 || target >= size) {
          losses[row] = target < 0 ? 0 : NAN;
          std::fill_n(values, size, zero);
          continue;
        }
        const float chosen = widen(values[target]);
        Vec highest = splat(chosen), total = {};
        for_lanes(size, LANES(j, n) {
          const Vec x = load_some(values + j, n);
          highest = ((lane_numbers() < std::uint32_t(n)) & (x > highest)) ? x : highest;
        });
        float top = chosen;
        for (int i = 0; i < kLanes; ++i) top = std::max(top, highest[i]);
        for_lanes(size, LANES(j, n) {
          const Vec weight = exp(load_some(values + j, n) - top);
          store(&weights[j], weight);
          total += lane_numbers() < std::uint32_t(n) ? weight : Vec{};
        });
        const float normaliser = sum(total);
        losses[row] = std::log(normaliser) + (top - chosen);
        if (!with_gradient) continue;
        const float inverse = 1 / normaliser;
        for_lanes(size, LANES(j, n) { store_some(values + j, load(&weights[j]) * inverse, n); });
        narrow(values + target, weights[target] * inverse - 1);
      }
    });
  });
}

}  // namespace fastweight
