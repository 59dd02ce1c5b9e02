// Recall's evidence. _recall/lookup/portable.py explains it.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <type_traits>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "common/recall_specs.h"

namespace fastweight {

typedef Token Tokens __attribute__((vector_size(4 * kLanes)));

// A bit for each lane in which a comparison holds.
INLINE unsigned lane_bits(Tokens holds) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)holds);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)holds);
#elif defined(__SSE2__)
  return _mm_movemask_ps((__m128)holds);
#elif defined(__aarch64__)
  return vaddvq_u32((uint32x4_t)(holds & Tokens{1, 2, 4, 8}));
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

constexpr char kFeatureNames[] = R"(["count", "share", "lateness", "distance"])";
constexpr int kSlotFeatures = 4;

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

// A slot is a context, by its row in an index, together with a source.
enum Source { kDocument, kCorpus, kSources };

constexpr int slot_of(int row, Source source) { return kSources * row + source; }
constexpr int row_of(int slot) { return slot / kSources; }
constexpr bool is_of_corpus(int slot) { return slot % kSources == kCorpus; }

// The summary has so many numbers for each slot, and then so many for all of them.
constexpr int kSlotSummary = 3, kOverallSummary = 4, kLayoutSummary = 12;

// A spec, and the sizes that follow from it.
template <class Spec>
struct Layout : Spec {
  static constexpr int kContexts = std::tuple_size_v<typename Spec::Contexts>;
  static constexpr int kCandidates = Spec::kPlaces[kContexts - 1];
  static constexpr int kSlots = kSources * (kContexts + (Spec::kNearest > 0));
  static constexpr int kFeatures = kSlotFeatures * kSlots;
  static constexpr int kSummary =
      kSlotSummary * kSlots + kOverallSummary + kLayoutSummary * Spec::kSeesLayout;
  static constexpr int kGateRows = 8 * parts_of(Spec::kGateUnits + 2, 8);
  using Key = std::conditional_t<Spec::kKeyBytes == 8, std::uint64_t, std::uint32_t>;

  static_assert(std::size(Spec::kPlaces) == kContexts, "Each context has a number of places");
  static_assert(kSlots <= 64 && kCandidates <= 32, "Each has a bit in a mask");
  static_assert(Spec::kFromDocument < 256 && Spec::kFromCorpus < 256, "A hit counts in bytes");
  static_assert(kCandidates % 16 == 0 && Spec::kRecent % 16 == 0 && Spec::kGateUnits % 16 == 0,
                "They fill whole vectors on every processor");
};

// Calls body(layout) for the spec with this place in `Specs`, if there is one.
template <std::size_t place = 0, class Body>
void with_layout(Index spec, const Body& body) {
  if constexpr (place < std::tuple_size_v<Specs>) {
    if (spec == place) return body(Layout<std::tuple_element_t<place, Specs>>{});
    with_layout<place + 1>(spec, body);
  }
}

// Its arrays have a row for each token. A kernel leaves those that it does not need null.
template <class L>
struct Evidence {
  Token (*candidates)[L::kCandidates];
  Hit (*hits)[L::kCandidates][L::kSlots];
  float (*summary)[L::kSummary];
  Token (*recent)[L::kRecent];

  Evidence(const Token* candidates, const Hit* hits, const float* summary, const Token* recent)
      : candidates(decltype(this->candidates)(candidates)),
        hits(decltype(this->hits)(hits)),
        summary(decltype(this->summary)(summary)),
        recent(decltype(this->recent)(recent)) {}
};

// Calls body(candidate, slot, features) wherever one of four candidates occurs in a slot. All
// other features are zero.
template <int slots, class Body>
INLINE void for_hits_of_four(const Hit (*hits)[slots], const Body& body) {
  for (int first = 0; first < 4 * slots; first += 64) {
    const Hit* const some = (const Hit*)hits + first;
    const int count = std::min(64, 4 * slots - first);
    std::uint64_t occurs = 0;
    for (int i = 0; i < count; i += kLanes) {
      Tokens words = {};
      std::memcpy(&words, some + i, sizeof(Hit) * std::min<int>(kLanes, count - i));
      occurs |= std::uint64_t(lane_bits(words != 0)) << i;
    }
    for_bits(occurs, [&](unsigned i) {
      body((first + i) / slots, (first + i) % slots, features_of(some[i]));
    });
  }
}

}  // namespace fastweight
