// Finding the occurrences of contexts in the corpus and in the document.
#pragma once

#include <vector>

#include "common/rows.h"
#include "recall_lookup/ngram_index.h"

namespace fastweight {

// A bit for each context that occurs only where the next one does.
template <class First, class... Rest>
constexpr std::uint64_t implying_the_next(std::tuple<First, Rest...>) {
  if constexpr (sizeof...(Rest) == 0) return 0;
  else {
    constexpr std::tuple<Rest...> rest;
    return First::implies(std::get<0>(rest)) | implying_the_next(rest) << 1;
  }
}

// Where the contexts of a block of tokens occur. The first index is the corpus.
template <class L>
class Matches {
  using Key = typename L::Key;
  using NgramIndex = fastweight::NgramIndex<Key>;
  using Entries = fastweight::Entries<Key>;
  static constexpr int kContexts = L::kContexts, kFromCorpus = L::kFromCorpus;
  static constexpr std::uint64_t kImplying = implying_the_next(typename L::Contexts{});

 public:
  Matches(const NgramIndex* indexes, Index index_count, const Bounds* bounds, Index count)
      : indexes_(indexes), index_count_(index_count), bounds_(bounds), count_(count),
        entries_(count * kContexts * (index_count + 1)), searches_(2 * count * (index_count + 1)) {}

  // Most long n-grams occur nowhere, which shows in their shorter ends without a search.
  void find(const Hash (*hashes)[kContexts]) {
    for (Index t = 0; t < count_; ++t) prefetch_directory(kContexts - 1, hashes[t]);
    for (int row = kContexts - 1; row >= 0; --row) {
      for (Index t = 0; t < count_; ++t) {
        const bool is_first = !(kImplying >> row & 1);
        const bool corpus = is_first || totals[t][slot_of(row + 1, kCorpus)] > 0;
        const bool document = is_first || totals[t][slot_of(row + 1, kDocument)] > 0;
        if (corpus) search_corpus(t, row, hashes[t][row]);
        if (document) search_document(t, row, hashes[t][row]);
        if (row && (corpus || document)) prefetch_directory(row - 1, hashes[t]);
      }
      searches_.finish();
      for (Index t = 0; t < count_; ++t) {
        const Entries* const found = entries(t, row);
        totals[t][slot_of(row, kCorpus)] = found[0].size() + found[1].size();
        Index& in_document = totals[t][slot_of(row, kDocument)] = 0;
        for (Index i = 1; i < index_count_; ++i) in_document += found[1 + i].size();
      }
    }
  }

  // Calls body(entry) for the occurrences that count, which are spread evenly over the corpus.
  template <class Body>
  INLINE void for_corpus(Index t, int row, const Body& body) {
    const Entries before = entries(t, row)[0], after = entries(t, row)[1];
    const std::size_t total = totals[t][slot_of(row, kCorpus)], in_before = before.size();
    const std::size_t stride = std::max<std::size_t>(total, kFromCorpus);
    for (std::size_t i = 0; i < std::min<std::size_t>(total, kFromCorpus); ++i) {
      const std::size_t number = i * stride / kFromCorpus;
      body(number < in_before ? before.first + number : after.first + (number - in_before));
    }
  }

  // Calls body(index, entry) for those that count in the document, the latest first.
  template <class Body>
  INLINE void for_document(Index t, int row, const Body& body) {
    Index left = L::kFromDocument;
    for (Index i = index_count_ - 1; i > 0 && left; --i) {
      const Entries found = entries(t, row)[1 + i];
      const Index count = std::min(left, found.size());
      for (Index back = 1; back <= count; ++back) body(indexes_[i], found.last - back);
      left -= count;
    }
  }

  // The search has already fetched the entries of an n-gram that has only a few.
  INLINE void prefetch_entries(Index t) {
    for (int row = 0; row < kContexts; ++row)
      if (totals[t][slot_of(row, kCorpus)] > kFromCorpus)
        for_corpus(t, row, [](const Key* entry) { prefetch(entry, 1); });
  }

  // For each token and slot, the number of occurrences.
  Index totals[kBlock][kSources * kContexts];

 private:
  // The corpus before and after its hidden part, and then each part of the document.
  Entries* entries(Index t, int row) {
    return &entries_[(t * kContexts + row) * (index_count_ + 1)];
  }

  INLINE void prefetch_directory(int row, const Hash* hashes) const {
    if (indexes_->size)
      __builtin_prefetch(indexes_->directory_entry(row, indexes_->bucket_of(hashes[row])));
  }
  INLINE void search_corpus(Index t, int row, Hash hash) {
    const NgramIndex& corpus = indexes_[0];
    searches_.add(corpus, row, hash, 0, bounds_[t].hidden_start, entries(t, row)[0]);
    searches_.add(corpus, row, hash, bounds_[t].hidden_stop, corpus.size, entries(t, row)[1]);
  }
  INLINE void search_document(Index t, int row, Hash hash) {
    for (Index i = 1; i < index_count_; ++i)
      searches_.add(indexes_[i], row, hash, bounds_[t].start, bounds_[t].stop,
                    entries(t, row)[1 + i]);
  }

  const NgramIndex* const indexes_;
  const Index index_count_;
  const Bounds* const bounds_;
  const Index count_;
  std::vector<Entries> entries_;
  Searches<Key> searches_;
};

}  // namespace fastweight
