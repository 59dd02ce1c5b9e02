// Recall's lookup. _recall/lookup/portable.py defines it.
#include "recall_lookup/matches.h"
#include "recall_lookup/recent_tokens.h"

namespace fastweight {
namespace {

// The occurrences that count for one token, slot after slot.
template <class L>
struct Occurrences {
  static constexpr int kMost = L::kContexts * (L::kFromDocument + L::kFromCorpus);
  std::uint64_t slots;  // A bit for each that has any.
  int counted[L::kSlots];
  const Token* successors[kMost];  // Read later, when they have arrived in the cache.
  Index positions[kMost];          // Only in the document.

  void read(Matches<L>& matches, Index t, const NgramIndex& corpus) {
    slots = 0;
    for (int slot = 0; slot < L::kSlots; ++slot)
      slots |= std::uint64_t(matches.totals[t][slot] > 0) << slot;
    int count = 0;
    for_bits(slots, [&](int slot) {
      const int before = count;
      const auto add = [&](const NgramIndex& index, const Key* entry) {
        const Index place = index.place_of(entry);
        __builtin_prefetch(successors[count] = index.successors + place);
        positions[count++] = index.first + place;
      };
      if (is_of_corpus(slot))
        matches.for_corpus(t, row_of(slot), [&, corpus](const Key* entry) { add(corpus, entry); });
      else
        matches.for_document(t, row_of(slot), add);
      counted[slot] = count - before;
    });
  }
};

// A number for each candidate.
template <class L>
struct PerCandidate {
  static constexpr int kParts = L::kCandidates / kLanes;
  Tokens parts[kParts] = {};

  // A bit for each candidate whose number is `value`.
  INLINE unsigned equal_to(Token value) const {
    unsigned bits = 0;
    for (int i = 0; i < kParts; ++i) bits |= lane_bits(parts[i] == value) << i * kLanes;
    return bits;
  }
  // A whole vector is written, since reading one just after writing a lane of it stalls.
  INLINE void set(int place, Token value) {
    for (int i = 0; i < kParts; ++i)
      parts[i] = (Tokens)lane_numbers() == place - i * kLanes ? Tokens{} + value : parts[i];
  }
  INLINE Token operator[](unsigned place) const { return parts[place / kLanes][place % kLanes]; }
};

// Writes the candidates, their hits and the slots' summary. Returns the number of candidates.
template <class L>
int tally(const Occurrences<L>& found, const Index* totals, Index position, Token* candidates,
          Hit (*hits)[L::kSlots], float* summary) {
  PerCandidate<L> listed;
  for (Tokens& part : listed.parts) part -= 1;
  std::memset(hits, 0, L::kCandidates * sizeof *hits);
  std::fill_n(summary, kSlotSummary * L::kSlots, 0.0f);
  int filled = 0, first = 0;
  for_bits(found.slots, [&](int slot) {
    const int counted = found.counted[slot], room = L::kPlaces[row_of(slot)];
    PerCandidate<L> counts, later;
    for (int number = 0; number < counted; ++number) {
      const Token token = *found.successors[first + number];
      if (filled < room && !listed.equal_to(token)) listed.set(filled++, token);
      for (int i = 0; i < listed.kParts; ++i) {  // A comparison that holds gives -1.
        counts.parts[i] -= listed.parts[i] == token;
        later.parts[i] -= counts.parts[i] == 0;
      }
    }
    Token most = 0;
    for_bits(~counts.equal_to(0) & ((std::uint64_t(1) << filled) - 1), [&](int k) {
      Hit hit = {std::uint8_t(counts[k]), std::uint8_t(counted), 0, 0};
      if (!is_of_corpus(slot)) {
        const Index distance = position - found.positions[first + later[k]];
        hit.later = later[k], hit.distance_bits = 64 - __builtin_clzll(distance | 1);
      }
      hits[k][slot] = hit, most = std::max(most, counts[k]);
    });
    float* const own = summary + kSlotSummary * slot;
    own[0] = 1;
    own[1] = std::log(float(totals[slot])) / 4;
    own[2] = float(most) / counted;
    first += counted;
  });
  std::memcpy(candidates, listed.parts, sizeof listed.parts);
  return filled;
}

template <class L>
void look_up(Index threads, Index rows, Index width, Index length, Index vocab,
             const Spelling* spelling, Index index_count, const NgramIndex* indexes,
             const Token* tokens, const Bounds* all_bounds, Evidence<L> evidence) {
  const Index blocks = (length + kBlock - 1) / kBlock;
  parallel_for(rows * blocks, threads, [&](Index task) {
    const Index row = task / blocks, first = task % blocks * kBlock;
    const Index count = std::min(kBlock, length - first), earlier = width - length + first;
    const Token* const own = tokens + row * width + earlier;
    const Index first_at = row * length + first;
    Key keys[kBlock][L::kContexts];
    for (Index t = 0; t < count; ++t)
      keys_of(typename L::Contexts{}, {own + t, earlier + t, spelling, vocab}, keys[t]);
    Matches<L> matches(indexes, index_count, all_bounds + first_at, count);
    matches.find(keys);

    // Entries are fetched two tokens ahead of their use, and their successors one token ahead.
    Occurrences<L> found[2];
    RecentTokens<L::kRecent, L::kHistory> recent_tokens;
    for (Index t = -2; t < count; ++t) {
      if (t + 2 < count) matches.prefetch_entries(t + 2);
      if (t + 1 >= 0 && t + 1 < count) found[(t + 1) % 2].read(matches, t + 1, indexes[0]);
      if (t < 0) continue;
      const Index at = first_at + t;
      const Bounds& bounds = all_bounds[at];
      const int filled = tally(found[t % 2], matches.totals[t], bounds.position,
                               evidence.candidates[at], evidence.hits[at], evidence.summary[at]);
      float* const overall = evidence.summary[at] + kSlotSummary * L::kSlots;
      overall[0] = std::log(float(1 + bounds.stop - bounds.start)) / 8;
      overall[1] = bounds.hidden_stop - bounds.hidden_start < indexes[0].size;
      overall[2] = float(filled) / L::kCandidates;
      overall[3] = 1;
      recent_tokens.list(own + t, earlier + t, bounds, evidence.recent[at]);
    }
  });
}

}  // namespace

// `indexes` holds the corpus, which may be empty, and then the parts of the document.
EXPORT void recall_look_up(Index threads, Index spec, Index rows, Index width, Index length,
                           Index vocab, const Spelling* spelling, Index index_count,
                           const NgramIndex* indexes, const Token* tokens, const Bounds* bounds,
                           Token* candidates, Hit* hits, float* summary, Token* recent) {
  with_layout(spec, [&](auto layout) {
    look_up<decltype(layout)>(threads, rows, width, length, vocab, spelling, index_count, indexes,
                              tokens, bounds, {candidates, hits, summary, recent});
  });
}

}  // namespace fastweight
