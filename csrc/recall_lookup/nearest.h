// The occurrences that are most like the present. _recall/likeness.py is the twin of this file.
#pragma once

#include "common/recall.h"

namespace fastweight {

// The tokens up to a position, to compare with those up to its occurrences.
template <class Id>
class Present {
  static constexpr int kWeighed = 16;
  static constexpr Token kWeights[kWeighed] = {3, 3, 4, 5, 5, 6, 7, 9,
                                               10, 12, 14, 17, 20, 23, 27, 32};
  // The weight of each set of the earlier eight tokens, and of the later.
  static constexpr auto kSums = [] {
    std::array<std::array<std::uint8_t, 256>, 2> sums = {};
    for (int i = 0; i < kWeighed; ++i)
      for (int set = 0; set < 256; ++set) sums[i / 8][set] += (set >> i % 8 & 1) * kWeights[i];
    return sums;
  }();

 public:
  explicit Present(const LastTokens& text) {
    Token token = 0;
    for (Token* at = std::end(tokens_); at != tokens_; --at) {
      const bool exists = token >= 0;
      token = exists ? text.back(std::end(tokens_) - at) : -1;
      at[-1] = exists ? unmarked(token) : -1;
    }
  }

  // To the tokens before `end`, of which only `known` may be read.
  INLINE int likeness(const Id* end, Index known) const {
    const Token* const own = std::end(tokens_);
    unsigned equal = 0;
    if (known >= kWeighed) {
      typedef Id Ids __attribute__((vector_size(sizeof(Id) * kLanes)));
      for (int i = 0; i < kWeighed; i += kLanes) {
        Ids theirs;
        Tokens ours;
        std::memcpy(&theirs, end - kWeighed + i, sizeof theirs);
        std::memcpy(&ours, own - kWeighed + i, sizeof ours);
        equal |= lane_bits(widened(theirs) == ours) << i;
      }
    } else {
      for (int back = 1; back <= known; ++back)
        equal |= (end[-back] == own[-back]) << (kWeighed - back);
    }
    int total = kSums[0][equal & 255] + kSums[1][equal >> 8];
    if (equal == (1 << kWeighed) - 1)
      for (int back = kWeighed + 1; back <= std::min<Index>(known, kTextReach); ++back, ++total)
        if (end[-back] != own[-back]) break;
    return total;
  }

 private:
  template <class Ids>
  static INLINE Tokens widened(Ids ids) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC 12 would go by halves.
    if constexpr (sizeof(Id) == 2) return (Tokens)_mm256_cvtepu16_epi32((__m128i)ids);
#endif
    return __builtin_convertvector(ids, Tokens);
  }

  Token tokens_[kTextReach];
};

// An occurrence, which ranks by its likeness and then by how late it is. Its bits are those of a
// normal double, since vectors of these can be compared on every processor.
struct Neighbour {
  std::uint64_t rank;

  static INLINE Neighbour of(std::uint64_t likeness, Index lateness, Token successor) {
    return {(256 + likeness) << 54 | (lateness & 0x3fffffff) << 24 | (successor & 0xffffff)};
  }
  int likeness() const { return rank >> 54 & 255; }
  Token successor() const { return rank & 0xffffff; }
};

// The best `most` distinct ones of a pool, the best first.
template <int most>
struct Nearest {
  typedef double Ranks __attribute__((vector_size(sizeof(Vec))));
  static constexpr int kRanks = kLanes / 2, kPadding = 2 * kRanks;
  int count = 0;
  Neighbour best[most + 1] = {};

  // Each round finds the next best. That has no branch to guess wrong, unlike sorting.
  void choose(Neighbour* pool, int size) {
    std::fill_n(pool + size, kPadding, Neighbour{});
    for (double last = INFINITY; count < most; ++count) {
      Ranks tops[2] = {};
      for (int at = 0; at < size; at += kPadding)
        for (int i = 0; i < 2; ++i) {
          Ranks some;
          std::memcpy(&some, pool + at + i * kRanks, sizeof some);
          some = some < last ? some : Ranks{};
          tops[i] = some > tops[i] ? some : tops[i];
        }
      const Ranks top = tops[0] > tops[1] ? tops[0] : tops[1];
      last = top[0];
      for (int i = 1; i < kRanks; ++i) last = std::max(last, top[i]);
      if (last == 0) break;
      std::memcpy(best + count, &last, sizeof last);
    }
  }
};

}  // namespace fastweight
