// The kinds of context. Each is the twin of the class with its name in _recall/contexts.py.
#pragma once

#include "common/recall_text.h"

namespace fastweight {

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

  static INLINE Hash hash(const LastTokens& text) { return text.ngram_hash<length>(); }
};

template <int length>
struct Word : Context<length> {
  static constexpr char kKind[] = "word";

  static INLINE Hash hash(const LastTokens& text) {
    Hash word = 0, scale = 1;
    for (int steps = 0; scale && steps < length; ++steps) {
      const Token token = text.back(steps);
      if (token < 0 || token >= text.spelling.vocab) break;
      word += scale * text.spelling.of(token)[0];
      scale *= text.spelling.of(token)[1];
    }
    return word ? word : text.ngram_hash<1>();
  }
};

template <class Kind>
struct ByPlace : Context<kTextReach> {
  static INLINE Hash hash(const LastTokens& text) {
    const LastBytes& bytes = text.bytes;
    if (bytes.in_word()) return mixed(Kind::in_word(bytes), 0);
    if (bytes.begins_line()) return mixed(Kind::at_a_line(bytes), 1);
    return mixed(Kind::elsewhere(bytes, text.ngram_hash<1>()), 2);
  }

  static Hash paired(Hash first, Hash second) { return mixed(mixed(first, 1), second); }
  static Line above(const LastBytes& text) { return text.line_above(text.end); }
};

struct Words : ByPlace<Words> {
  static constexpr char kKind[] = "words";

  static Hash in_word(const LastBytes& text) {
    const Place start = text.word_start(text.end);
    return paired(text.folded_hash(start, text.end), text.word_hash(start));
  }
  static Hash at_a_line(const LastBytes& text) {
    const Line line = above(text);
    return paired(text.first_word_hash(line), text.shape_hash(line.start, line.stop));
  }
  static Hash elsewhere(const LastBytes& text, Hash) { return text.word_hash(text.end); }
};

struct Names : ByPlace<Names> {
  static constexpr char kKind[] = "names";

  static Hash in_word(const LastBytes& text) {
    const auto begins = [](Place at) {
      return !is_joined(at) | (at[-1] == '_') | (is_upper(at[0]) & !is_upper(at[-1]));
    };
    return text.folded_hash(text.last(text.end, begins), text.end);
  }
  static Hash at_a_line(const LastBytes& text) {
    return paired(text.first_word_hash(above(text)), text.word_hash(text.end));
  }
  static Hash elsewhere(const LastBytes& text, Hash last_token) {
    return paired(last_token + text.byte_before(text.bracket), text.word_hash(text.bracket));
  }
};

struct Shape : ByPlace<Shape> {
  static constexpr char kKind[] = "shape";

  static Hash in_word(const LastBytes& text) {
    return text.exact_hash(text.word_start(text.end), text.end);
  }
  static Hash at_a_line(const LastBytes& text) { return of_last(text, 9); }
  static Hash elsewhere(const LastBytes& text, Hash) { return of_last(text, 6); }

  static Hash of_last(const LastBytes& text, int count) {
    const auto is_enough = [&](Place at) { return !(count -= !is_joined(at) & !is_blank(*at)); };
    return text.shape_hash(text.last(text.end, is_enough), text.end);
  }
};

}  // namespace fastweight
