// Making and changing an index. _recall/indexing/portable.py defines both.
#include "common/parallel.h"
#include "recall_lookup/ngram_index.h"

namespace fastweight {
namespace {

// Calls body(hash, place) for each key of a row, in their order.
template <class Key, class Body>
INLINE void for_keys(const NgramIndex<Key>& index, int row, const Body& body) {
  const int bits = index.position_bits(), shift = index.bucket_shift();
  for (Index number = 0, buckets = Index(1) << index.directory_bits; number < buckets; ++number) {
    const auto [first, last] = index.bucket(row, number);
    for (const Key* entry = first; entry < last; ++entry) {
      const Hash key = Hash(number) << shift | *entry;
      body(key >> bits, key & ((Hash(1) << bits) - 1));
    }
  }
}

template <class Key>
void splice_row(const NgramIndex<Key>* indexes, int row, const Index* edges, Index spans) {
  const auto &old = indexes[0], &added = indexes[1], &out = indexes[2];
  const int bits = out.position_bits(), shift = out.bucket_shift();
  const Index size = out.size, kept = size - added.size;
  std::vector<Hash> more;
  for_keys(added, row,
           [&](Hash hash, Hash place) { more.push_back(hash << bits | (kept + place)); });
  more.push_back(~Hash(0));
  // By the number of edges that a place has passed: an odd one lies in a gap.
  std::vector<Index> closed(2 * spans + 1);
  for (Index i = 0; i < 2 * spans; i += 2) closed[i + 2] = closed[i] + edges[i + 1] - edges[i];

  Key* const keys = const_cast<Key*>(out.keys) + row * size;
  std::int32_t* const stops = const_cast<std::int32_t*>(out.directory_entry(row, 0)) + 1;
  const Hash* next = more.data();
  Index count = 0;
  const auto write = [&](Hash key) {
    if (count < size) keys[count] = key, stops[key >> shift & out.bucket_mask()] = ++count;
  };
  for_keys(old, row, [&](Hash hash, Index place) {
    Index passed = 0;
    for (Index left = 2 * spans + 1; left > 1; left -= left / 2)
      passed += left / 2 & -Index(edges[passed + left / 2 - 1] <= place);
    if (passed % 2) return;
    const Hash key = hash << bits | (place - closed[passed]);
    while (*next < key) write(*next++);
    write(key);
  });
  while (next != &more.back()) write(*next++);
  for (Index i = 0; i <= out.bucket_mask(); ++i) stops[i] = std::max(stops[i], stops[i - 1]);
}

}  // namespace

// Writes `hashes` [contexts, count] for the last of `width` tokens.
EXPORT void recall_hashes(Index spec, const Hash* spelled, Index vocab, Index columns,
                          const Token* tokens, Index width, Index count, Hash* hashes) {
  constexpr Index kAtOnce = 256;
  with_layout(spec, [&](auto layout) {
    for (Index first = 0; first < count; first += kAtOnce) {
      const Index earlier = width - count + first, size = std::min(kAtOnce, count - first);
      const Texts<kAtOnce> texts(tokens + earlier, size, earlier, {spelled, vocab, columns});
      for (Index at = 0; at < size; ++at)
        hashes_of<decltype(layout)>(texts[at], hashes + first + at, count);
    }
  });
}

// The table has the old index, the added one, and the result, whose directory is all zeros.
EXPORT void recall_splice(Index threads, Index key_bytes, Index rows, const void* table,
                          const Index* removed, Index spans) {
  parallel_queue(rows, threads, [&](Index row) {
    if (key_bytes == 8) splice_row((const NgramIndex<std::uint64_t>*)table, row, removed, spans);
    else splice_row((const NgramIndex<std::uint32_t>*)table, row, removed, spans);
  });
}

}  // namespace fastweight
