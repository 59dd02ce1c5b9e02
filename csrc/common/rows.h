// Loops for the operations that treat each row of a matrix on its own.
#pragma once

#include "common/parallel.h"

namespace fastweight {

// Rows are dealt out in blocks of a fixed size, so that sums do not depend on the thread count.
constexpr Index kBlock = 64;

template <class Body>
void for_blocks(Index rows, Index threads, const Body& body) {
  parallel_for((rows + kBlock - 1) / kBlock, threads, [&](Index block) {
    body(block, block * kBlock, std::min(rows, (block + 1) * kBlock));
  });
}

// Calls body(offset, lanes) along a row. Full vectors are known as such at compile time.
template <class Body>
INLINE void for_lanes(Index size, const Body& body) {
  Index j = 0;
  for (; j + kLanes <= size; j += kLanes) body(j, kLanes);
  if (j < size) body(j, size - j);
}

#define LANES(j, n) [&](Index j, Index n) __attribute__((always_inline))

INLINE Bits lane_numbers() {
  Bits numbers = {};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

}  // namespace fastweight
