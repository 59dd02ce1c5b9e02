// Recall's lookup. _ops/recall_lookup/portable.py defines it, and _tokens/ngram_index.py the index.
#include <cmath>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "common/recall.h"
#include "common/rows.h"

namespace fastweight {
namespace {

using Key = std::uint64_t;
using Token = std::int32_t;

constexpr int kOrderOfRow[kOrders] = {12, 6, 4, 3, 2, 1};
constexpr int kPositionBits = 24, kHashBits = 39;
constexpr Key kMultiplier = 0x9e3779b97f4a7c15u;

// A row of the table that _ops/recall_lookup/cpu.py builds.
struct NgramIndex {
  const Key* keys;
  const Token* successors;
  Index size, first;
  const std::int32_t* directory;
  Index directory_bits;
};

struct Bounds {
  Index position, start, stop, hidden_start, hidden_stop;
};

Token unmarked(Token token) { return std::max(token, ~token); }

struct Spelling {
  Key ending, scale;
};

Key as_key(Key hash) { return hash * kMultiplier >> (64 - kHashBits) << kPositionBits; }

// The hash of the word that the text ends with at `last`, or 0 if it ends with none.
Key word_hash(const Token* last, Index earlier, const Spelling* spelling, Index vocab) {
  Key hash = 0, scale = 1;
  for (Index back = 0; scale && back < kOrderOfRow[0] && back <= earlier; ++back) {
    if (last[-back] < 0 || last[-back] >= vocab) break;
    hash += scale * spelling[last[-back]].ending;
    scale *= spelling[last[-back]].scale;
  }
  return hash;
}

// The keys of the n-grams that end at `last`, before which the row has `earlier` tokens.
void ngram_keys(const Token* last, Index earlier, Key keys[kOrders][kBlock], Index column) {
  Key running = 0;
  bool reaches = true;
  for (int order = 1, row = kOrders - 1; row >= 0; ++order) {
    const Token token = order <= earlier + 1 ? last[1 - order] : -1;
    running = (running + (reaches ? Key(unmarked(token)) + 1 : 0)) * kMultiplier;
    running ^= running >> 32;
    reaches &= token >= 0;
    if (order == kOrderOfRow[row]) keys[row--][column] = as_key(running);
  }
}

const std::int32_t* directory_entry(const NgramIndex& index, int row, Key key) {
  const Index bucket = key >> (kHashBits + kPositionBits - index.directory_bits);
  return index.directory + row * ((Index(1) << index.directory_bits) + 1) + bucket;
}

// Binary searches that go in step and without branches, so that their cache misses overlap.
class Searches {
 public:
  explicit Searches(Index count) { open_.reserve(count), results_.reserve(count); }

  // Asks for the first of the sorted keys from `first` to `last` that is not below `key`.
  void add(const Key* first, const Key* last, Key key) {
    if (last > first) open_.push_back({first, key, int(last - first), int(results_.size())});
    results_.push_back(first);
  }

  // Asks where all the occurrences of an n-gram start, and where they stop.
  void add_group(const NgramIndex& index, int row, Key key) {
    Index low = 0, high = index.size;
    if (index.directory) {
      const std::int32_t* const edges = directory_entry(index, row, key);
      low = std::clamp<Index>(edges[0], 0, index.size);
      high = std::clamp<Index>(edges[1], low, index.size);
    }
    const Key* const keys = index.keys + row * index.size;
    __builtin_prefetch(keys + (low + high) / 2);
    for (Key wanted : {key, key + index.size}) add(keys + low, keys + high, wanted);
  }

  // Asks where in such a group the occurrences from `position` onwards start.
  void add_within(const NgramIndex& index, const Key* const* group, Key key, Index position) {
    const Index place = position - index.first;
    add(group[place >= index.size], group[place > 0], key + place);
  }

  // The results, in the order of the questions.
  const std::vector<const Key*>& finish() {
    for (std::size_t count = open_.size(), left; count; count = left) {
      left = 0;
      for (std::size_t i = 0; i < count; ++i) {
        Open search = open_[i];
        const int half = search.size / 2, is_later = search.first[half] < search.key;
        search.first += is_later * (half + 1);
        search.size = half - is_later * (1 - search.size % 2);
        __builtin_prefetch(search.first + search.size / 2);
        results_[search.number] = search.first;
        open_[left] = search;
        left += search.size > 0;
      }
    }
    return results_;
  }

 private:
  struct Open {
    const Key* first;
    Key key;
    int size, number;
  };
  std::vector<Open> open_;
  std::vector<const Key*> results_;
};

// The limit only keeps a damaged index from being read out of bounds.
Index place_of(const Key* entry, const NgramIndex& index) {
  return std::min<Index>(*entry & ((1 << kPositionBits) - 1), index.size - 1);
}

struct Occurrences {
  Index total = 0;
  int counted = 0;
  const Token* successors[kFromCorpus];  // Read later, when they have arrived in the cache.
  Index distances[kFromDocument];
};

// `edges` has the start and the stop of the visible occurrences in each index, the latest first.
void read_document(const NgramIndex* indexes, Index count, const Key* const* edges, Index position,
                   Occurrences& found) {
  for (const NgramIndex* index = indexes + count; index-- != indexes; edges += 2) {
    found.total += edges[1] - edges[0];
    for (const Key* entry = edges[1]; entry > edges[0] && found.counted < kFromDocument;) {
      const Index place = place_of(--entry, *index);
      __builtin_prefetch(found.successors[found.counted] = index->successors + place);
      found.distances[found.counted++] = position - index->first - place;
    }
  }
}

// `group` has the start and the stop of the occurrences, and `gap` those of the hidden ones.
void read_corpus(const NgramIndex& index, const Key* const* group, const Key* const* gap,
                 Occurrences& found) {
  const Index hidden = std::max<Index>(0, gap[1] - gap[0]);
  found.total = group[1] - group[0] - hidden;
  found.counted = std::clamp<Index>(found.total, 0, kFromCorpus);
  const Index stride = std::max<Index>(found.total, kFromCorpus);
  for (int i = 0, count = found.counted; i < count; ++i) {
    const Key* entry = group[0] + i * stride / kFromCorpus;
    entry += (entry >= gap[0]) * hidden;
    __builtin_prefetch(found.successors[i] = index.successors + place_of(entry, index));
  }
}

// A bit for each of the candidates that is `token`.
unsigned places_of(Token token, const Token* candidates) {
  unsigned bits = 0;
#if defined(__SSE2__)
  for (int k = 0; k < kCandidates; k += 4) {
    const __m128i four = _mm_loadu_si128((const __m128i*)(candidates + k));
    bits |= _mm_movemask_ps(_mm_castsi128_ps(_mm_cmpeq_epi32(four, _mm_set1_epi32(token)))) << k;
  }
#else
  for (int k = 0; k < kCandidates; ++k) bits |= unsigned(candidates[k] == token) << k;
#endif
  return bits;
}

// Adds a slot's occurrences to the evidence of one position.
void tally(const Occurrences& found, int slot, Token* candidates, int& filled, Hit (*hits)[kSlots],
           float* summary) {
  const int room = slot < kSlots - 2 ? kFromNgrams : kCandidates;
  int most = 0;
  for (int i = 0; i < found.counted; ++i) {
    const Token token = *found.successors[i];
    const int place = __builtin_ctz(places_of(token, candidates) | 1 << filled);
    if (place == room) continue;
    if (place == filled) candidates[filled++] = token;
    Hit& hit = hits[place][slot];
    if (slot % 2 == 0 && !hit.count)
      hit.later = i, hit.distance_bits = 64 - __builtin_clzll(found.distances[i] | 1);
    hit.counted = found.counted;
    most = std::max<int>(most, ++hit.count);
  }
  summary[3 * slot] = found.total > 0;
  summary[3 * slot + 1] = found.total > 1 ? std::log(float(found.total)) / 4 : 0;
  summary[3 * slot + 2] = float(most) / std::max(1, found.counted);
}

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

}  // namespace

// `indexes` holds the corpus, which may be empty, and then the parts of the document.
EXPORT void recall_look_up(Index threads, Index rows, Index width, Index length, Index vocab,
                           const Spelling* spelling, Index index_count,
                           const NgramIndex* indexes, const Token* tokens, const Bounds* all_bounds,
                           Token (*candidates)[kCandidates], Hit (*hits)[kCandidates][kSlots],
                           float (*summary)[kSummary], Token (*recent)[kRecent]) {
  const Index blocks = (length + kBlock - 1) / kBlock;
  parallel_for(rows * blocks, threads, [&](Index task) {
    const Index row = task / blocks, first = task % blocks * kBlock;
    const Index count = std::min(kBlock, length - first), earlier = width - length + first;
    const Token* const own = tokens + row * width + earlier;
    Key keys[kOrders][kBlock];
    for (Index t = 0; t < count; ++t) {
      ngram_keys(own + t, earlier + t, keys, t);
      if (const Key word = word_hash(own + t, earlier + t, spelling, vocab))
        keys[kOrders - 1][t] = as_key(word);
    }

    for (Index t = 0; t < count && indexes[0].directory; ++t)
      for (int order = 0; order < kOrders; ++order)
        __builtin_prefetch(directory_entry(indexes[0], order, keys[order][t]));

    // In training, the document is a part of the corpus, and one group serves both.
    const Index shared = index_count > 1 && indexes[1].keys == indexes[0].keys;
    Searches whole(2 * index_count * count * kOrders), parts(2 * index_count * count * kOrders);
    for (Index t = 0; t < count; ++t)
      for (int order = 0; order < kOrders; ++order)
        for (Index i = shared; i < index_count; ++i)
          whole.add_group(indexes[i], order, keys[order][t]);
    const Key* const* const all_groups = whole.finish().data();

    const Index first_at = row * length + first, groups_size = 2 * (index_count - shared);
    const Key* const* groups = all_groups;
    for (Index t = 0; t < count; ++t)
      for (int order = 0; order < kOrders; ++order, groups += groups_size) {
        const Bounds& bounds = all_bounds[first_at + t];
        for (Index position : {bounds.hidden_start, bounds.hidden_stop})
          parts.add_within(indexes[0], groups, keys[order][t], position);
        for (Index i = index_count - 1; i > 0; --i)
          for (Index position : {bounds.start, bounds.stop})
            parts.add_within(indexes[i], groups + 2 * (i - shared), keys[order][t], position);
      }
    const Key* const* edges = parts.finish().data();
    groups = all_groups;

    RecentTokens recent_tokens;
    for (Index t = 0; t < count; ++t) {
      const Index at = first_at + t;
      const Bounds& bounds = all_bounds[at];
      Occurrences found[kSlots];
      for (int order = 0; order < kOrders;
           ++order, groups += groups_size, edges += 2 * index_count) {
        read_document(indexes + 1, index_count - 1, edges + 2, bounds.position, found[2 * order]);
        read_corpus(indexes[0], groups, edges, found[2 * order + 1]);
      }
      int filled = 0;
      std::fill_n(candidates[at], kCandidates, -1);
      std::memset(hits[at], 0, sizeof hits[at]);
      for (int slot = 0; slot < kSlots; ++slot)
        tally(found[slot], slot, candidates[at], filled, hits[at], summary[at]);
      float* const overall = summary[at] + 3 * kSlots;
      overall[0] = std::log(float(1 + bounds.stop - bounds.start)) / 8;
      overall[1] = bounds.hidden_stop - bounds.hidden_start < indexes[0].size;
      overall[2] = float(filled) / kCandidates;
      overall[3] = 1;
      recent_tokens.list(own + t, earlier + t, bounds, recent[at]);
    }
  });
}

}  // namespace fastweight
