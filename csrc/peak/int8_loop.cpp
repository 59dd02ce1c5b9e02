// The least that a pass of a quantised base can cost, which the benchmarks set it against.
#include "llama/quantised_product.h"

namespace fastweight {

template <int Rows>
static float multiply_all(const std::int8_t* weights, Index count) {
  PairSums sums[Rows];
  Ints total = {};
  for (Index i = 0; i + 2 * kLanes <= count; i += 2 * kLanes) {
    __builtin_prefetch(weights + i + 4096);
    const Ints pairs = load_pairs(weights + i);
    for (int row = 0; row < Rows; ++row) sums[row].add(pairs, Ints{} + 3 + 2 * row);
  }
  for (const PairSums& each : sums) total ^= each.total();
  return sum(__builtin_convertvector(total, Vec));
}

// Multiplies each weight for one token or for eight. The sums keep that from being dropped.
EXPORT void int8_loop(Index threads, Index rows, Index count, const std::int8_t* weights,
                      float* sums) {
  parallel_for(threads, threads, [&](Index thread) {
    const std::int8_t* own = weights + count / threads * thread;
    sums[thread] = (rows == 1 ? multiply_all<1> : multiply_all<8>)(own, count / threads);
  });
}

}  // namespace fastweight
