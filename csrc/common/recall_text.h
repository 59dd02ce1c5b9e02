// How recall reads tokens as text. _recall/spelling.py is the twin of this file.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/simd.h"

namespace fastweight {

using Token = std::int32_t;
using Hash = std::uint64_t;
using Place = const std::uint8_t*;

constexpr Hash kMultiplier = 0x9e3779b97f4a7c15u;
constexpr int kTextReach = 64, kMostBytes = 31, kWordColumns = 2;

inline Token unmarked(Token token) { return std::max(token, ~token); }

INLINE Hash mixed(Hash first, Hash second) {
  const Hash hash = (first + second) * kMultiplier;
  return hash ^ hash >> 32;
}

struct Spelling {
  const Hash* rows;
  Index vocab, columns;

  INLINE const Hash* of(Token token) const { return rows + token * columns; }
};

INLINE bool is_upper(std::uint8_t byte) { return unsigned(byte - 'A') < 26; }
INLINE std::uint8_t folded(std::uint8_t byte) { return byte | is_upper(byte) << 5; }
INLINE bool is_blank(std::uint8_t byte) { return (byte == ' ') | (byte == '\t') | (byte == '\r'); }
INLINE bool is_word(std::uint8_t byte) {
  return (unsigned((byte | 32) - 'a') < 26) | (unsigned(byte - '0') < 10) | (byte == '_') |
         (byte > 0x7f);
}
// Whether the byte after a place goes on with the word before it.
INLINE bool is_joined(Place at) { return is_word(at[0]) & is_word(at[-1]) & (at[0] < 0xe0); }

struct Line {
  Place start, indented, stop;
};

// The text that one position sees. The byte before the floor can be read, and makes no difference.
struct LastBytes {
  Place floor, end;
  Place bracket;  // The place after the innermost one that is open, or else the floor.

  // The place before the last byte that `holds`, or else the floor.
  template <class Test>
  INLINE Place last(Place at, const Test& holds) const {
    while (at > floor && !holds(--at)) {}
    return at;
  }
  template <class Test>
  INLINE Place back_over(Place at, const Test& holds) const {
    while (at > floor && holds(at[-1])) --at;
    return at;
  }
  Place word_start(Place from) const {
    return last(from, [](Place at) { return is_word(*at) & !is_joined(at); });
  }
  Line line_to(Place stop) const {
    const Place start = back_over(stop, [](std::uint8_t byte) { return byte != '\n'; });
    return {start, std::find_if_not(start, stop, is_blank), stop};
  }
  Line line_above(Place line_start) const {
    return line_to(back_over(line_start, [](std::uint8_t x) { return is_blank(x) || x == '\n'; }));
  }
  bool in_word() const { return end > floor && is_word(end[-1]); }
  bool begins_line() const {
    const Place at = back_over(end, is_blank);
    return at == floor || at[-1] == '\n';
  }
  int byte_before(Place at) const { return at > floor ? at[-1] : 0; }

  template <class Read>
  INLINE Hash hash(Place start, Place stop, const Read& read) const {
    Hash sum = 0;
    for (Place at = start > floor ? start : stop; at < stop; ++at) {
      const std::uint8_t byte = read(at);
      sum = byte ? sum * kMultiplier + byte : sum;
    }
    return sum;
  }
  Hash exact_hash(Place start, Place stop) const {
    return hash(start, stop, [](Place at) { return *at; });
  }
  Hash folded_hash(Place start, Place stop) const {
    return hash(start, stop, [](Place at) { return folded(*at); });
  }
  Hash shape_hash(Place start, Place stop) const {
    return hash(start, stop, [](Place at) { return is_joined(at) ? 0 : is_word(*at) ? 'a' : *at; });
  }
  Hash word_hash(Place from) const {
    const Place stop = back_over(from, [](std::uint8_t byte) { return !is_word(byte); });
    return folded_hash(word_start(stop), stop);
  }
  Hash first_word_hash(Line line) const {
    Place stop = std::min(line.indented + 1, line.stop);
    while (stop < line.stop && is_joined(stop)) ++stop;
    return exact_hash(line.indented, stop);
  }
};

// The text up to one position, before which it has `earlier` tokens.
struct LastTokens {
  const Token* last;
  Index earlier;
  Spelling spelling;
  LastBytes bytes;

  INLINE Token back(int steps) const { return steps <= earlier ? last[-steps] : -1; }

  // It is unrolled, so that the n-grams of a position share their common steps.
  template <int length>
  INLINE Hash ngram_hash() const {
    Hash hash = 0;
    bool reaches = true;
#pragma GCC unroll 32
    for (int steps = 0; steps < length; ++steps) {
      const Token token = back(steps);
      hash = mixed(hash, reaches ? Hash(unmarked(token)) + 1 : 0);
      reaches &= token >= 0;
    }
    return hash;
  }
};

// The texts up to each of at most `most` tokens, before which there are `earlier` ones.
template <int most>
class Texts {
 public:
  Texts(const Token* first, Index count, Index earlier, Spelling spelling)
      : first_(first), earlier_(earlier), spelling_(spelling) {
    std::uint8_t* end = bytes_;
    Place starts[kTextReach + most], opened = ++end, scanned = end;
    std::uint16_t brackets[sizeof bytes_];  // Where the open ones end, as a stack.
    int depth = 0;
    bytes_[0] = 0, brackets[0] = 0;
    for (Index at = 1 - kTextReach; at < count; ++at) {
      const Token token = -at <= earlier ? first[at] : -1;
      starts[at + kTextReach] = end;
      if (token < 0) {
        opened = end, *end++ = '\n';
      } else if (token < spelling.vocab && spelling.columns > kWordColumns) {
        const Place spelled = Place(spelling.of(token) + kWordColumns);
        std::memcpy(end, spelled + 1, kMostBytes);
        end += std::min<int>(spelled[0], kMostBytes);
      }
      if (at < 0) continue;
      for (; scanned < end; ++scanned) {
        const int byte = *scanned;
        brackets[depth + 1] = scanned + 1 - bytes_;  // It counts only if the depth rises.
        depth += ((byte == '(') | ((byte | 32) == '{')) -
                 (((byte == ')') | ((byte | 32) == '}')) & (depth > 0));
      }
      const Place floor = std::max(opened, starts[at + 1]);
      texts_[at] = {floor, end, std::max<Place>(floor, bytes_ + brackets[depth])};
    }
  }

  LastTokens operator[](Index at) const {
    return {first_ + at, earlier_ + at, spelling_, texts_[at]};
  }

 private:
  const Token* const first_;
  const Index earlier_;
  const Spelling spelling_;
  LastBytes texts_[most];
  std::uint8_t bytes_[(kTextReach + most) * kMostBytes];
  static_assert(sizeof bytes_ < 1 << 16);
};

}  // namespace fastweight
