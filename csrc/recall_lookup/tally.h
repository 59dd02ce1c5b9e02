// From the occurrences of a token's contexts to its candidates, their hits and the slots' summary.
#pragma once

#include <vector>

#include "recall_lookup/nearest.h"

namespace fastweight {

template <class L>
class Tally {
  static constexpr std::uint8_t kUnlisted = L::kCandidates;

 public:
  explicit Tally(Index vocab) : vocab_(vocab), places_(vocab + 1, kUnlisted) {}

  void begin(Token* candidates, Hit (*hits)[L::kSlots], float* summary) {
    candidates_ = candidates, hits_ = hits, summary_ = summary, filled_ = 0;
    std::fill_n(candidates, L::kCandidates, -1);
    std::memset(hits, 0, L::kCandidates * sizeof *hits);
    std::fill_n(summary, kSlotSummary * L::kSlots, 0.0f);
  }

  // The nearest of both sources come first, and of equals those of the document.
  void list_nearest(const Nearest<L::kNearest>* nearest) {
    const Neighbour *own = nearest[kDocument].best, *const own_end = own + nearest[kDocument].count;
    const Neighbour *far = nearest[kCorpus].best, *const far_end = far + nearest[kCorpus].count;
    while (own < own_end || far < far_end) {
      const bool is_own = far == far_end || (own < own_end && own->likeness() >= far->likeness());
      list((is_own ? own++ : far++)->successor(), L::kPlaces[0]);
    }
  }

  // `closeness` gives a hit its last two bytes, from the number of its first occurrence.
  template <class Successor, class Closeness>
  INLINE void add(int slot, int counted, int room, float amount, const Successor& successor,
                  const Closeness& closeness) {
    std::uint8_t places[256], counts[kUnlisted + 1] = {}, firsts[kUnlisted + 1], most = 0;
    for (int number = 0; number < counted; ++number) places[number] = list(successor(number), room);
    std::uint64_t occurs = 0;
    for (int number = counted; number--;) {
      const int k = places[number];
      ++counts[k], firsts[k] = number, occurs |= std::uint64_t(1) << k;
    }
    for_bits(occurs & ((std::uint64_t(1) << kUnlisted) - 1), [&](int k) {
      Hit hit = {counts[k], std::uint8_t(counted), 0, 0};
      closeness(firsts[k], hit);
      hits_[k][slot] = hit, most = std::max(most, counts[k]);
    });
    float* const own = summary_ + kSlotSummary * slot;
    own[0] = 1, own[1] = amount, own[2] = float(most) / counted;
  }

  // Returns the number of candidates.
  int finish() {
    for (int k = 0; k < filled_; ++k) place_of(candidates_[k]) = kUnlisted;
    return filled_;
  }

 private:
  INLINE std::uint8_t& place_of(Token token) { return places_[std::min<unsigned>(token, vocab_)]; }

  INLINE int list(Token token, int room) {
    std::uint8_t& place = place_of(token);
    if ((place == kUnlisted) & (filled_ < room)) candidates_[filled_] = token, place = filled_++;
    return place;
  }

  const unsigned vocab_;
  std::vector<std::uint8_t> places_;
  Token* candidates_;
  Hit (*hits_)[L::kSlots];
  float* summary_;
  int filled_;
};

}  // namespace fastweight
