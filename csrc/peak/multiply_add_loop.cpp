// The most arithmetic that the processor can do, which the benchmarks set training against.
#include "common/parallel.h"

namespace fastweight {

// Each thread does `rounds` × 12 independent multiply-adds of whole vectors, and touches no memory.
// Writes how many floating-point operations that was, and a sum that keeps them from being dropped.
EXPORT void multiply_add_loop(Index threads, Index rounds, double* operations, float* sums) {
  constexpr int kChains = 12;
  parallel_for(threads, threads, [&](Index thread) {
    Vec chains[kChains];
    const Vec factor = splat(1.0f / rounds), term = splat(1.0f + thread);
    for (int i = 0; i < kChains; ++i) chains[i] = splat(i);
    for (Index round = 0; round < rounds; ++round)
      for (Vec& chain : chains) chain = chain * factor + term;
    for (int i = 1; i < kChains; ++i) chains[0] += chains[i];
    sums[thread] = sum(chains[0]);
  });
  *operations = 2.0 * kLanes * kChains * rounds * threads;
}

}  // namespace fastweight
