// Recall's lookup. _recall/lookup/portable.py defines it.
#include "recall_lookup/matches.h"
#include "recall_lookup/recent_tokens.h"

namespace fastweight {
namespace {

// The occurrences that count for one token, slot after slot.
struct Occurrences {
  static constexpr int kMost = kOrders * (kFromDocument + kFromCorpus);
  unsigned slots;  // A bit for each that has any.
  int counted[kSlots];
  const Token* successors[kMost];  // Read later, when they have arrived in the cache.
  Index positions[kMost];          // Only in the document.

  void read(Matches& matches, Index t, const NgramIndex& corpus) {
    slots = 0;
    for (int slot = 0; slot < kSlots; ++slot)
      slots |= unsigned(matches.totals[t][slot] > 0) << slot;
    int count = 0;
    for_bits(slots, [&](int slot) {
      const int before = count;
      const auto add = [&](const NgramIndex& index, const Key* entry) {
        const Index place = index.place_of(entry);
        __builtin_prefetch(successors[count] = index.successors + place);
        positions[count++] = index.first + place;
      };
      if (slot % 2)
        matches.for_corpus(t, slot / 2, [&, corpus](const Key* entry) { add(corpus, entry); });
      else
        matches.for_document(t, slot / 2, add);
      counted[slot] = count - before;
    });
  }
};

// A number for each candidate.
struct PerCandidate {
  static constexpr int kParts = kCandidates / kLanes;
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
int tally(const Occurrences& found, const Index* totals, Index position, Token* candidates,
          Hit (*hits)[kSlots], float* summary) {
  PerCandidate listed;
  for (Tokens& part : listed.parts) part -= 1;
  std::memset(hits, 0, kCandidates * sizeof *hits);
  std::fill_n(summary, 3 * kSlots, 0.0f);
  int filled = 0, first = 0;
  for_bits(found.slots, [&](int slot) {
    const int counted = found.counted[slot], room = slot < 2 * kWordRow ? kFromNgrams : kCandidates;
    PerCandidate counts, later;
    for (int number = 0; number < counted; ++number) {
      const Token token = *found.successors[first + number];
      if (filled < room && !listed.equal_to(token)) listed.set(filled++, token);
      for (int i = 0; i < PerCandidate::kParts; ++i) {  // A comparison that holds gives -1.
        counts.parts[i] -= listed.parts[i] == token;
        later.parts[i] -= counts.parts[i] == 0;
      }
    }
    Token most = 0;
    for_bits(~counts.equal_to(0) & ((1u << filled) - 1), [&](int k) {
      Hit hit = {std::uint8_t(counts[k]), std::uint8_t(counted), 0, 0};
      if (slot % 2 == 0) {
        const Index distance = position - found.positions[first + later[k]];
        hit.later = later[k], hit.distance_bits = 64 - __builtin_clzll(distance | 1);
      }
      hits[k][slot] = hit, most = std::max(most, counts[k]);
    });
    summary[3 * slot] = 1;
    summary[3 * slot + 1] = std::log(float(totals[slot])) / 4;
    summary[3 * slot + 2] = float(most) / counted;
    first += counted;
  });
  std::memcpy(candidates, listed.parts, sizeof listed.parts);
  return filled;
}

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
    const Index first_at = row * length + first;
    Key keys[kBlock][kOrders];
    for (Index t = 0; t < count; ++t)
      ngram_keys(own + t, earlier + t, word_hash(own + t, earlier + t, spelling, vocab), keys[t]);
    Matches matches(indexes, index_count, all_bounds + first_at, count);
    matches.find(keys);

    // Entries are fetched two tokens ahead of their use, and their successors one token ahead.
    Occurrences found[2];
    RecentTokens recent_tokens;
    for (Index t = -2; t < count; ++t) {
      if (t + 2 < count) matches.prefetch_entries(t + 2);
      if (t + 1 >= 0 && t + 1 < count) found[(t + 1) % 2].read(matches, t + 1, indexes[0]);
      if (t < 0) continue;
      const Index at = first_at + t;
      const Bounds& bounds = all_bounds[at];
      const int filled = tally(found[t % 2], matches.totals[t], bounds.position, candidates[at],
                               hits[at], summary[at]);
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
