// The distinct tokens of a document, the latest first, for one position after another.
#pragma once

#include "recall_lookup/ngram_index.h"

namespace fastweight {

template <int kRecent, int kHistory>
class RecentTokens {
 public:
  // `own` points at the token at `bounds.position`, before which the row has `earlier` tokens.
  void list(const Token* own, Index earlier, const Bounds& bounds, Token* out) {
    const Index oldest =
        std::max(bounds.start, bounds.position - std::min<Index>(earlier, kHistory - 1));
    const Token* const latest = own - (bounds.position - bounds.stop);
    if (bounds.stop == stop_ + 1 && bounds.start == start_ && bounds.stop == bounds.position)
      move_to_front(unmarked(*own), bounds.stop);
    else
      rebuild(latest, bounds.stop, oldest);
    start_ = bounds.start, stop_ = bounds.stop;
    while (size_ && positions_[size_ - 1] < oldest) --size_;
    std::fill(std::copy_n(tokens_, size_, out), out + kRecent, -1);
  }

 private:
  void move_to_front(Token token, Index position) {
    int place = std::find(tokens_, tokens_ + size_, token) - tokens_;
    if (place == size_ && size_ < kRecent) ++size_;
    place = std::min(place, kRecent - 1);
    std::copy_backward(tokens_, tokens_ + place, tokens_ + place + 1);
    std::copy_backward(positions_, positions_ + place, positions_ + place + 1);
    tokens_[0] = token, positions_[0] = position;
  }
  void rebuild(const Token* latest, Index position, Index oldest) {
    constexpr int kBuckets = 8 * kRecent;
    Token seen[kBuckets];
    std::fill_n(seen, kBuckets, -1);
    for (size_ = 0; position >= oldest && size_ < kRecent; --position, --latest) {
      const Token token = unmarked(*latest);
      int bucket = token % kBuckets;
      while (seen[bucket] >= 0 && seen[bucket] != token) bucket = (bucket + 1) % kBuckets;
      if (seen[bucket] == token) continue;
      seen[bucket] = tokens_[size_] = token, positions_[size_++] = position;
    }
  }
  Token tokens_[kRecent];
  Index positions_[kRecent], start_ = -1, stop_ = -2;
  int size_ = 0;
};

}  // namespace fastweight
