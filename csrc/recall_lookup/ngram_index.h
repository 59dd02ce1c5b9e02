// The keys of an n-gram index, and searching among them. _recall/ngram_index.py defines both.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "common/recall.h"

namespace fastweight {

constexpr int kPositionBits = 24, kHashBits = 39;

// What a token may see. `Query` in _recall/lookup/portable.py explains them.
struct Bounds {
  Index position, start, stop, hidden_start, hidden_stop;
};

// The key of each context at the end of the text.
template <class... Contexts>
INLINE void keys_of(std::tuple<Contexts...>, LastTokens text, Key* keys) {
  ((*keys++ = Contexts::hash(text) * kMultiplier >> (64 - kHashBits) << kPositionBits), ...);
}

// Neighbours in a row of an index.
struct Entries {
  const Key *first, *last;

  Index size() const { return last - first; }
};

// A row of the table that _recall/lookup/cpu.py builds. The limits in its methods only keep a
// damaged index from being read out of bounds.
struct NgramIndex {
  const Key* keys;
  const Token* successors;
  Index size, first;
  const std::int32_t* directory;
  Index directory_bits;

  const std::int32_t* directory_entry(int row, Key key) const {
    const Index number = key >> (kHashBits + kPositionBits - directory_bits);
    return directory + row * ((Index(1) << directory_bits) + 1) + number;
  }
  // Some entries, among which are all of this n-gram's.
  Entries bucket(int row, Key key) const {
    const Key* const all = keys + row * size;
    if (!directory) return {all, all + size};
    const std::int32_t* const edges = directory_entry(row, key);
    const Index low = std::clamp<Index>(edges[0], 0, size);
    return {all + low, all + std::clamp<Index>(edges[1], low, size)};
  }
  Index place_of(const Key* entry) const {
    return std::min<Index>(*entry & ((1 << kPositionBits) - 1), size - 1);
  }
};

// Binary searches that go in step and without branches, so that their cache misses overlap.
class Searches {
 public:
  explicit Searches(Index most) : open_(new Search[most]), narrow_(new Search[most]) {}

  // `finish` will set `result` to the n-gram's occurrences at positions from `start` to `stop`.
  INLINE void add(const NgramIndex& index, Entries bucket, Key key, Index start, Index stop,
                  Entries& result) {
    start = std::max<Index>(start - index.first, 0);
    stop = std::min(stop - index.first, index.size);
    result = {bucket.first, bucket.first};
    if (start < stop && bucket.size())
      keep({bucket.first, bucket.first, key + start, key + stop, bucket.size(), &result});
  }

  void finish() {
    while (const Index count = std::exchange(opens_, 0))
      for (Index i = 0; i < count; ++i) keep(open_[i].halved());
    for (Index i = 0, count = std::exchange(narrows_, 0); i < count; ++i) {
      Search search = narrow_[i];
      for (int left = kNarrow; left > 1; left /= 2) search = search.halved();
      *search.result = {search.low + (*search.low < search.low_key),
                        search.high + (*search.high < search.high_key)};
    }
  }

 private:
  // So few keys are fetched all at once.
  static constexpr int kNarrow = 32;

  // Each end of the result lies at most `size` entries after its pointer.
  struct Search {
    const Key *low, *high;
    Key low_key, high_key;
    Index size;
    Entries* result;

    INLINE Search halved() const {
      const Index half = size / 2;
      return {low + (half & -Index(low[half] < low_key)),
              high + (half & -Index(high[half] < high_key)),
              low_key, high_key, size - half, result};
    }
  };

  INLINE void keep(const Search& search) {
    __builtin_prefetch(search.low + search.size / 2);
    __builtin_prefetch(search.high + search.size / 2);
    if (search.size > kNarrow) {
      open_[opens_++] = search;
    } else {
      for (Index at : {Index(0), search.size / 4, 3 * search.size / 4, search.size - 1})
        __builtin_prefetch(search.low + at), __builtin_prefetch(search.high + at);
      narrow_[narrows_++] = search;
    }
  }

  std::unique_ptr<Search[]> open_, narrow_;
  Index opens_ = 0, narrows_ = 0;
};

}  // namespace fastweight
