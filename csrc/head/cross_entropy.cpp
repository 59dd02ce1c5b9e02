#include "head/cross_entropy.h"

namespace fastweight {

// Writes each row's loss and, if asked, replaces its logits with their gradient.
EXPORT void cross_entropy(Index threads, Index is_bfloat16, Index rows, Index size,
                          Index with_gradient, const Index* targets, void* logits, float* losses) {
  with_storage(is_bfloat16, [&](auto zero) {
    const Index parts = std::min(rows, threads);
    parallel_for(parts, threads, [&](Index part) {
      const Floats weights(size + kLanes);
      for (Index row = rows * part / parts; row < rows * (part + 1) / parts; ++row)
        losses[row] = row_cross_entropy((decltype(zero)*)logits + row * size, size, targets[row],
                                        with_gradient, weights);
    });
  });
}

}  // namespace fastweight
