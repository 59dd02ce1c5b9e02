// The sizes of recall's evidence. _recall/lookup/portable.py explains them.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "common/simd.h"

namespace fastweight {

constexpr int kOrders = 6, kSlots = 2 * kOrders, kCandidates = 16, kSummary = 3 * kSlots + 4;
constexpr int kFromDocument = 16, kFromCorpus = 32, kFromNgrams = 12;
constexpr int kRecent = 256, kHistory = 2048;

using Token = std::int32_t;
typedef Token Tokens __attribute__((vector_size(4 * kLanes)));

// A bit for each lane in which a comparison holds.
INLINE unsigned lane_bits(Tokens holds) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)holds);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)holds);
#elif defined(__SSE2__)
  return _mm_movemask_ps((__m128)holds);
#else
  unsigned bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= (holds[i] & 1) << i;
  return bits;
#endif
}

template <class Body>
INLINE void for_bits(std::uint64_t bits, const Body& body) {
  for (; bits; bits &= bits - 1) body(__builtin_ctzll(bits));
}

struct Hit {
  std::uint8_t count, counted, later, distance_bits;
};

constexpr int kSlotFeatures = 4, kFeatures = kSlotFeatures * kSlots;

typedef float Features __attribute__((vector_size(4 * kSlotFeatures)));

// `hit_features` in _recall/blend/portable.py defines them.
inline const auto kLog1p = [] {
  std::array<float, 256> table;
  for (int count = 0; count < 256; ++count) table[count] = std::log1p(float(count));
  return table;
}();

INLINE Features features_of(Hit hit) {
  const Features above = {kLog1p[hit.count], float(hit.count), 1, float(hit.distance_bits)};
  return above / Features{1, float(hit.counted + !hit.counted), float(1 + hit.later), 16};
}

// Calls body(candidate, slot, features) wherever one of four candidates occurs in a slot. All
// other features are zero.
template <class Body>
INLINE void for_hits_of_four(const Hit (*hits)[kSlots], const Body& body) {
  const Hit* const all = hits[0];
  std::uint64_t occurs = 0;
  for (int i = 0; i < 4 * kSlots; i += kLanes) {
    Tokens words;
    std::memcpy(&words, all + i, sizeof words);
    occurs |= std::uint64_t(lane_bits(words != 0)) << i;
  }
  for_bits(occurs, [&](unsigned i) { body(i / kSlots, i % kSlots, features_of(all[i])); });
}

}  // namespace fastweight
