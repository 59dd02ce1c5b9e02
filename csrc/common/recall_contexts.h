// The kinds of context. Each is the twin of the class with its name in _recall/contexts.py.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/simd.h"

namespace fastweight {

using Token = std::int32_t;
using Key = std::uint64_t;

constexpr Key kMultiplier = 0x9e3779b97f4a7c15u;

inline Token unmarked(Token token) { return std::max(token, ~token); }

struct Spelling {
  Key ending, scale;
};

// The text up to one position, before which it has `earlier` tokens.
struct LastTokens {
  const Token* last;
  Index earlier;
  const Spelling* spelling;
  Index vocab;

  INLINE Token back(int steps) const { return steps <= earlier ? last[-steps] : -1; }

  // It is unrolled, so that the n-grams of a position share their common steps.
  template <int length>
  INLINE Key ngram_hash() const {
    Key hash = 0;
    bool reaches = true;
#pragma GCC unroll 32
    for (int steps = 0; steps < length; ++steps) {
      const Token token = back(steps);
      hash = (hash + (reaches ? Key(unmarked(token)) + 1 : 0)) * kMultiplier;
      hash ^= hash >> 32;
      reaches &= token >= 0;
    }
    return hash;
  }
};

template <int length>
struct Context {
  static constexpr int kLength = length;

  template <class Other>
  static constexpr bool implies(Other) { return false; }
};

template <int length>
struct Ngram : Context<length> {
  static constexpr char kKind[] = "ngram";

  using Context<length>::implies;
  template <int other>
  static constexpr bool implies(Ngram<other>) { return other < length; }

  static INLINE Key hash(const LastTokens& text) { return text.ngram_hash<length>(); }
};

template <int length>
struct Word : Context<length> {
  static constexpr char kKind[] = "word";

  static INLINE Key hash(const LastTokens& text) {
    Key word = 0, scale = 1;
    for (int steps = 0; scale && steps < length; ++steps) {
      const Token token = text.back(steps);
      if (token < 0 || token >= text.vocab) break;
      word += scale * text.spelling[token].ending;
      scale *= text.spelling[token].scale;
    }
    return word ? word : text.ngram_hash<1>();
  }
};

}  // namespace fastweight
