// The sizes of recall's evidence. _ops/recall_lookup/portable.py explains them.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

namespace fastweight {

constexpr int kOrders = 6, kSlots = 2 * kOrders, kCandidates = 16, kSummary = 3 * kSlots + 4;
constexpr int kFromDocument = 16, kFromCorpus = 32, kFromNgrams = 12;
constexpr int kRecent = 256, kHistory = 2048;

struct Hit {
  std::uint8_t count, counted, later, distance_bits;
};

constexpr int kSlotFeatures = 4, kFeatures = kSlotFeatures * kSlots;

// Calls body(index, value) for the features of the slots in which a candidate occurs. All others
// are zero. `hit_features` in _ops/recall_blend/portable.py defines them.
template <class Body>
inline __attribute__((always_inline)) void for_features(const Hit* hits, const Body& body) {
  static const auto log1p = [] {
    std::array<float, 256> table;
    for (int count = 0; count < 256; ++count) table[count] = std::log1p(float(count));
    return table;
  }();
  unsigned occurs = 0;
  for (int slot = 0; slot < kSlots; ++slot) occurs |= unsigned(hits[slot].count > 0) << slot;
  for (; occurs; occurs &= occurs - 1) {
    const int slot = __builtin_ctz(occurs);
    const Hit hit = hits[slot];
    body(kSlotFeatures * slot, log1p[hit.count]);
    body(kSlotFeatures * slot + 1, float(hit.count) / (hit.counted + !hit.counted));
    body(kSlotFeatures * slot + 2, 1.0f / (1 + hit.later));
    body(kSlotFeatures * slot + 3, hit.distance_bits / 16.0f);
  }
}

}  // namespace fastweight
