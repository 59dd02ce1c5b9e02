// Recall's lookup. _recall/lookup/portable.py defines it.
#include "recall_lookup/layout.h"
#include "recall_lookup/matches.h"
#include "recall_lookup/nearest.h"
#include "recall_lookup/recent_tokens.h"
#include "recall_lookup/tally.h"

namespace fastweight {
namespace {

// The occurrences that count for one token, slot after slot.
template <class L, class Id>
struct Occurrences {
  using NgramIndex = fastweight::NgramIndex<typename L::Key>;
  static constexpr int kMost = L::kContexts * (L::kFromDocument + L::kFromCorpus);
  std::uint64_t slots;  // A bit for each that has any.
  int counted[L::kSlots];
  const Id* successors[kMost];  // Read later, when they have arrived in the cache.
  Index positions[kMost];
  Index known[kMost];  // How many tokens their indexes have before them.

  void read(Matches<L>& matches, Index t, const NgramIndex& corpus) {
    slots = 0;
    for (int slot = 0; slot < kSources * L::kContexts; ++slot)
      slots |= std::uint64_t(matches.totals[t][slot] > 0) << slot;
    int count = 0;
    for_bits(slots, [&](int slot) {
      const int before = count;
      const auto add = [&](const NgramIndex& index, auto* entry) {
        const Index place = index.place_of(entry);
        __builtin_prefetch(successors[count] = (const Id*)index.successors + place);
        if (L::kNearest) __builtin_prefetch(successors[count] - 16);
        known[count] = index.lead + place;
        positions[count++] = index.first + place;
      };
      if (is_of_corpus(slot))
        matches.for_corpus(t, row_of(slot), [&, corpus](auto* entry) { add(corpus, entry); });
      else
        matches.for_document(t, row_of(slot), add);
      counted[slot] = count - before;
    });
  }

  void find_nearest(const Present<Id>& present, Index start, Nearest<L::kNearest>* nearest) const {
    Neighbour pools[kSources][kMost + Nearest<L::kNearest>::kPadding];
    int at = 0, sizes[kSources] = {};
    for_bits(slots, [&](int slot) {
      const Index oldest = is_of_corpus(slot) ? 0 : start;
      Neighbour* out = pools[slot % kSources] + sizes[slot % kSources];
      sizes[slot % kSources] += counted[slot];
      for (const int stop = at + counted[slot]; at < stop; ++at) {
        const Index lateness = positions[at] - oldest, seen = std::min(known[at], lateness + 1);
        *out++ = Neighbour::of(present.likeness(successors[at], seen), lateness, *successors[at]);
      }
    });
    for (Source source : {kDocument, kCorpus}) nearest[source].choose(pools[source], sizes[source]);
  }
};

template <class L, class Id>
int tally(const Occurrences<L, Id>& found, const Index* totals, const LastTokens& text,
          const Bounds& bounds, Tally<L>& out) {
  Nearest<L::kNearest> nearest[kSources];
  if constexpr (L::kNearest > 0) {
    found.find_nearest(Present<Id>(text), bounds.start, nearest);
    out.list_nearest(nearest);
  }
  int first = 0;
  for_bits(found.slots, [&](int slot) {
    const auto successor = [&](int number) { return *found.successors[first + number]; };
    const auto closeness = [&](int number, Hit& hit) {
      if (is_of_corpus(slot)) return;
      const Index distance = bounds.position - found.positions[first + number];
      hit.later = number, hit.distance_bits = 64 - __builtin_clzll(distance | 1);
    };
    const float amount = std::log(float(totals[slot])) / 4;
    out.add(slot, found.counted[slot], L::kPlaces[row_of(slot)], amount, successor, closeness);
    first += found.counted[slot];
  });
  for (Source source : {kDocument, kCorpus}) {
    const Neighbour* const best = nearest[source].best;
    if (!L::kNearest || !nearest[source].count) continue;
    const auto successor = [&](int number) { return best[number].successor(); };
    const auto closeness = [&](int number, Hit& hit) {
      hit.later = number, hit.distance_bits = best[number].likeness() / 5;
    };
    const float amount = best->likeness() / 128.0f;
    out.add(slot_of(L::kContexts, source), nearest[source].count, 0, amount, successor, closeness);
  }
  return out.finish();
}

template <class L, class Id>
void look_up(Index threads, Index rows, Index width, Index length, Spelling spelling,
             Index index_count, const NgramIndex<typename L::Key>* table, const Token* tokens,
             const Bounds* all_bounds, Evidence<L> evidence) {
  const Index blocks = (length + kBlock - 1) / kBlock;
  parallel_queue(rows * blocks, threads, [&](Index task) {
    const Index row = task / blocks, first = task % blocks * kBlock;
    const Index count = std::min(kBlock, length - first), earlier = width - length + first;
    const Token* const own = tokens + row * width + earlier;
    const auto* const indexes = table + row * index_count;
    const Index first_at = row * length + first;
    const Texts<kBlock> texts(own, count, earlier, spelling);
    Hash hashes[kBlock][L::kContexts];
    for (Index t = 0; t < count; ++t) hashes_of<L>(texts[t], hashes[t]);
    Matches<L> matches(indexes, index_count, all_bounds + first_at, count);
    matches.find(hashes);

    // Entries are fetched two tokens ahead of their use, and their successors one token ahead.
    Occurrences<L, Id> found[2];
    Tally<L> out(spelling.vocab);
    RecentTokens<L::kRecent, L::kHistory> recent_tokens;
    for (Index t = -2; t < count; ++t) {
      if (t + 2 < count) matches.prefetch_entries(t + 2);
      if (t + 1 >= 0 && t + 1 < count) found[(t + 1) % 2].read(matches, t + 1, indexes[0]);
      if (t < 0) continue;
      const Index at = first_at + t;
      const Bounds& bounds = all_bounds[at];
      out.begin(evidence.candidates[at], evidence.hits[at], evidence.summary[at]);
      const int filled = tally(found[t % 2], matches.totals[t], texts[t], bounds, out);
      float* const overall = evidence.summary[at] + kSlotSummary * L::kSlots;
      overall[0] = std::log(float(1 + bounds.stop - bounds.start)) / 8;
      overall[1] = bounds.hidden_stop - bounds.hidden_start < indexes[0].size;
      overall[2] = float(filled) / L::kCandidates;
      overall[3] = 1;
      if (L::kSeesLayout) write_layout(texts[t].bytes, overall + kOverallSummary);
      recent_tokens.list(own + t, earlier + t, bounds, evidence.recent[at]);
    }
  });
}

}  // namespace

// For each row, `indexes` holds the corpus and then the parts of the document. Any may be empty.
EXPORT void recall_look_up(Index threads, Index spec, Index rows, Index width, Index length,
                           const Hash* spelled, Index vocab, Index columns, Index id_bytes,
                           Index index_count, const void* indexes, const Token* tokens,
                           const Bounds* bounds, Token* candidates, Hit* hits, float* summary,
                           Token* recent) {
  with_layout(spec, [&](auto layout) {
    using L = decltype(layout);
    const auto run = [&](auto id) {
      look_up<L, decltype(id)>(threads, rows, width, length, {spelled, vocab, columns}, index_count,
                               (const NgramIndex<typename L::Key>*)indexes, tokens, bounds,
                               {candidates, hits, summary, recent});
    };
    if constexpr (L::kKeyBytes == 4)
      if (id_bytes == 2) return run(std::uint16_t{});
    run(Token{});
  });
}

}  // namespace fastweight
