// Recall's lookup. _ops/recall_lookup/portable.py defines it, and _tokens/ngram_index.py the index.
#include <cmath>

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
};

struct Bounds {
  Index position, start, stop, hidden_start, hidden_stop;
};

Token unmarked(Token token) { return std::max(token, ~token); }

// The keys of the n-grams that end at `last`, before which the row has `earlier` tokens.
void ngram_keys(const Token* last, Index earlier, Key keys[kOrders][kBlock], Index column) {
  Key running = 0;
  bool reaches = true;
  for (int order = 1, row = kOrders - 1; row >= 0; ++order) {
    const Token token = order <= earlier + 1 ? last[1 - order] : -1;
    running = (running + (reaches ? Key(unmarked(token)) + 1 : 0)) * kMultiplier;
    running ^= running >> 32;
    reaches &= token >= 0;
    if (order == kOrderOfRow[row])
      keys[row--][column] = running * kMultiplier >> (64 - kHashBits) << kPositionBits;
  }
}

// A block's binary searches go in step and without branches, so that their cache misses overlap.
void search_together(const Key* sorted, Index size, const Key* keys, Index count, const Key** found) {
  std::fill_n(found, count, sorted);
  for (; size > 1; size -= size / 2)
    for (Index i = 0; i < count; ++i) found[i] += (found[i][size / 2 - 1] < keys[i]) * (size / 2);
  if (size)
    for (Index i = 0; i < count; ++i) found[i] += *found[i] < keys[i];
}

// The occurrences of one n-gram in one index.
class Group {
 public:
  Group(const NgramIndex& index, int row, Key key, const Key* begin)
      : index_(index), key_(key), begin_(begin) {
    const Index room = index.keys + (row + 1) * index.size - begin;
    Index reach = 0;
    while (reach < room && begin[reach] < key + index.size) reach = 2 * reach + 1;
    end_ = search(begin + (reach + 1) / 2, begin + std::min(reach, room), key + index.size);
  }
  const Key* begin() const { return begin_; }
  const Key* end() const { return end_; }
  const Key* from(Index position) const {
    if (position <= index_.first) return begin_;
    if (position >= index_.first + index_.size) return end_;
    return search(begin_, end_, key_ + (position - index_.first));
  }
  // The clamp only keeps a damaged index from being read out of bounds.
  Index place(const Key* entry) const { return std::min<Key>(*entry - key_, index_.size - 1); }

 private:
  static const Key* search(const Key* low, const Key* high, Key key) {
    const Key* found;
    search_together(low, high - low, &key, 1, &found);
    return found;
  }
  const NgramIndex& index_;
  const Key key_, *begin_, *end_;
};

struct Occurrences {
  Index total = 0;
  int counted = 0;
  Token successors[kFromCorpus];
  Index distances[kFromDocument];
};

// Adds a slot's occurrences to the evidence of one position.
void tally(const Occurrences& found, int slot, Token* candidates, int& filled,
           Hit (*hits)[kSlots], float* summary) {
  int most = 0;
  for (int i = 0; i < found.counted; ++i) {
    int match = 0;
    for (int k = 0; k < kCandidates; ++k) match += candidates[k] == found.successors[i] ? k + 1 : 0;
    if (!match && filled == kCandidates) continue;
    if (!match) candidates[filled] = found.successors[i], match = ++filled;
    Hit& hit = hits[std::min(match, kCandidates) - 1][slot];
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
EXPORT void recall_look_up(Index threads, Index rows, Index width, Index length, Index index_count,
                           const NgramIndex* indexes, const Token* tokens, const Bounds* all_bounds,
                           Token (*candidates)[kCandidates], Hit (*hits)[kCandidates][kSlots],
                           float (*summary)[kSummary], Token (*recent)[kRecent]) {
  const Index blocks = (length + kBlock - 1) / kBlock;
  parallel_for(rows * blocks, threads, [&](Index task) {
    const Index row = task / blocks, first = task % blocks * kBlock;
    const Index count = std::min(kBlock, length - first), earlier = width - length + first;
    const Token* const own = tokens + row * width + earlier;
    Key keys[kOrders][kBlock];
    for (Index t = 0; t < count; ++t) ngram_keys(own + t, earlier + t, keys, t);

    // In training, the document is a part of the corpus, and one search serves both.
    const Index shared = index_count > 1 && indexes[1].keys == indexes[0].keys;
    std::vector<const Key*> begins(index_count * kOrders * count);
    const auto begins_of = [&](Index i, int order) {
      return &begins[((i == shared ? 0 : i) * kOrders + order) * count];
    };
    for (Index i = 0; i < index_count; ++i)
      for (int order = 0; order < kOrders && !(shared && i == 1); ++order)
        search_together(indexes[i].keys + order * indexes[i].size, indexes[i].size, keys[order],
                        count, begins_of(i, order));

    RecentTokens recent_tokens;
    for (Index t = 0; t < count; ++t) {
      const Index at = row * length + first + t;
      const Bounds& bounds = all_bounds[at];
      Occurrences found[kSlots];
      for (int order = 0; order < kOrders; ++order) {
        const Group corpus(indexes[0], order, keys[order][t], begins_of(0, order)[t]);
        Occurrences &near = found[2 * order], &far = found[2 * order + 1];
        for (Index i = index_count - 1; i > 0; --i) {
          const NgramIndex& index = indexes[i];
          const Group group =
              i == shared ? corpus : Group(index, order, keys[order][t], begins_of(i, order)[t]);
          const Key *low = group.from(bounds.start), *entry = group.from(bounds.stop);
          near.total += entry - low;
          for (; entry > low && near.counted < kFromDocument; ++near.counted) {
            const Index place = group.place(--entry);
            near.successors[near.counted] = index.successors[place];
            near.distances[near.counted] = bounds.position - index.first - place;
          }
        }
        const Key* const hidden = corpus.from(bounds.hidden_start);
        const Index skipped = std::max<Index>(0, corpus.from(bounds.hidden_stop) - hidden);
        far.total = corpus.end() - corpus.begin() - skipped;
        far.counted = std::min<Index>(far.total, kFromCorpus);
        for (int i = 0; i < far.counted; ++i) {
          const Key* entry = corpus.begin() + (far.total > kFromCorpus ? i * far.total / kFromCorpus : i);
          far.successors[i] = indexes[0].successors[corpus.place(entry + (entry >= hidden) * skipped)];
        }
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
