// Loops for the operations that treat each row of a matrix on its own.
#pragma once

#include "common/floats.h"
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

// Calls write(offset, lanes, exp(read(offset, lanes))) along a row.
template <class Read, class Write>
INLINE void for_exponentials(Index size, const Read& read, const Write& write) {
  Index j = 0;
  for (; j + 4 * kLanes <= size; j += 4 * kLanes) {
    Vec x[4];
    for (int i = 0; i < 4; ++i) x[i] = read(j + i * kLanes, kLanes);
    exponentiate(x);
    for (int i = 0; i < 4; ++i) write(j + i * kLanes, kLanes, x[i]);
  }
  for_lanes(size - j, LANES(i, n) { write(j + i, n, exp(read(j + i, n))); });
}

// The largest of `size` values and of `least`.
template <class T>
INLINE float largest(const T* values, Index size, float least) {
  Vec highest[4] = {splat(least), splat(least), splat(least), splat(least)};
  Index j = 0;
  for (; j + 4 * kLanes <= size; j += 4 * kLanes)
    for (int i = 0; i < 4; ++i) {
      const Vec x = load(values + j + i * kLanes);
      highest[i] = x > highest[i] ? x : highest[i];
    }
  for (int i = 1; i < 4; ++i) highest[0] = highest[i] > highest[0] ? highest[i] : highest[0];
  for (int i = 0; i < kLanes; ++i) least = std::max(least, highest[0][i]);
  for (; j < size; ++j) least = std::max(least, widen(values[j]));
  return least;
}

INLINE void add_to(float* total, const float* term, Index size) {
  for_lanes(size, LANES(j, n) {
    store_some(total + j, load_some(total + j, n) + load_some(term + j, n), n);
  });
}

}  // namespace fastweight
