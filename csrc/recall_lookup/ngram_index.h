// The keys of an n-gram index, and searching among them. _recall/ngram_index.py defines both.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "common/recall.h"

namespace fastweight {

template <class Key>
constexpr int kHashBits = sizeof(Key) == 8 ? 39 : 27;

// What a token may see. `Query` in _recall/lookup/portable.py explains them.
struct Bounds {
  Index position, start, stop, hidden_start, hidden_stop;
};

// Writes the hash of each context at the end of the text, `stride` apart.
template <class L>
INLINE void hashes_of(const LastTokens& text, Hash* out, Index stride = 1) {
  constexpr int kDropped = 64 - kHashBits<typename L::Key>;
  const auto write = [&](auto... contexts) {
    ((*out = contexts.hash(text) * kMultiplier >> kDropped, out += stride), ...);
  };
  std::apply(write, typename L::Contexts{});
}

// Neighbours in a row of an index.
template <class Key>
struct Entries {
  const Key *first, *last;

  Index size() const { return last - first; }
};

// A row of the table that _recall/indexing/cpu.py builds. The limits in its methods only keep a
// damaged index from being read out of bounds.
template <class Key>
struct NgramIndex {
  const Key* keys;
  const std::int32_t* directory;
  const void* successors;
  Index size, first, lead, directory_bits;

  int position_bits() const { return sizeof(Key) == 8 ? 24 : directory_bits + 5; }
  int bucket_shift() const { return kHashBits<Key> + position_bits() - directory_bits; }
  Index bucket_mask() const { return (Index(1) << directory_bits) - 1; }
  Index bucket_of(Hash hash) const { return hash >> (kHashBits<Key> - directory_bits); }

  const std::int32_t* directory_entry(int row, Index bucket) const {
    return directory + row * (bucket_mask() + 2) + bucket;
  }
  Entries<Key> bucket(int row, Index number) const {
    const Key* const all = keys + row * size;
    const std::int32_t* const edges = directory_entry(row, number);
    const Index low = std::clamp<Index>(edges[0], 0, size);
    return {all + low, all + std::clamp<Index>(edges[1], low, size)};
  }
  Index place_of(const Key* entry) const {
    return std::min<Index>(*entry & ((Hash(1) << position_bits()) - 1), size - 1);
  }
};

// Binary searches that go in step and without branches, so that their cache misses overlap.
template <class Key>
class Searches {
  using Entries = fastweight::Entries<Key>;

 public:
  explicit Searches(Index most) : open_(new Search[most]), narrow_(new Search[most]) {}

  // `finish` will set `result`, which is empty, to the occurrences from `start` to `stop`.
  INLINE void add(const NgramIndex<Key>& index, int row, Hash hash, Index start, Index stop,
                  Entries& result) {
    start = std::max<Index>(start - index.first, 0);
    stop = std::min(stop - index.first, index.size);
    if (start >= stop) return;
    const Entries bucket = index.bucket(row, index.bucket_of(hash));
    const Hash key = Key(hash << index.position_bits());
    if (bucket.size())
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
    Hash low_key, high_key;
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
      const auto fetch = [&](Index at) {
        __builtin_prefetch(search.low + at), __builtin_prefetch(search.high + at);
      };
      fetch(0), fetch(search.size - 1);
      if (sizeof(Key) == 8) fetch(search.size / 4), fetch(3 * search.size / 4);
      narrow_[narrows_++] = search;
    }
  }

  std::unique_ptr<Search[]> open_, narrow_;
  Index opens_ = 0, narrows_ = 0;
};

}  // namespace fastweight
