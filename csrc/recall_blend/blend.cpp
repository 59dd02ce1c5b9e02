// What recall feeds into the network. _recall/blend/portable.py defines it.
#include "common/kernels.h"
#include "common/rows.h"

namespace fastweight {
namespace {

constexpr int kBlended = 4;

INLINE Features load_features(const float* from) {
  Features x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

// Lane k is the weight of candidate k.
template <class L>
INLINE Vec weights_of(const Hit (*hits)[L::kSlots], const float* trust) {
  static_assert(L::kBlended == kBlended, "`for_hits_of_four` gives their features");
  Features terms[kBlended] = {};
  for_hits_of_four(hits, [&](int k, int slot, Features features) {
    terms[k] += features * load_features(trust + kSlotFeatures * slot);
  });
  Vec logits = {};
  for (int k = 0; k < kBlended; ++k)
    logits[k] = (terms[k][0] + terms[k][1]) + (terms[k][2] + terms[k][3]);
  return sigmoid(logits - 1);
}

template <class L>
void forward(Index threads, bool is_bfloat16, Index rows, Index vocab, Index size,
             const float* embedding, const float* trust, Evidence<L> evidence, void* out) {
  const float scale = std::sqrt(float(size));
  with_storage(is_bfloat16, [&](auto zero) {
    for_blocks(rows, threads, [&](Index, Index first, Index last) {
      for (Index row = first; row < last; ++row) {
        const float* vectors[kBlended];
        float weights[kBlended];
        const Vec shares = weights_of<L>(evidence.hits[row], trust);
        for (int k = 0; k < kBlended; ++k) {
          const Token token = evidence.candidates[row][k];
          const bool exists = token >= 0 && token < vocab;
          vectors[k] = embedding + (exists ? token : 0) * size;
          weights[k] = exists ? scale * shares[k] : 0;
        }
        auto* const to = (decltype(zero)*)out + row * (size + L::kSummary);
        for_lanes(size, LANES(j, n) {
          Vec blend = {};
          for (int k = 0; k < kBlended; ++k) blend += weights[k] * load_some(vectors[k] + j, n);
          store_some(to + j, blend, n);
        });
        for_lanes(L::kSummary, LANES(j, n) {
          store_some(to + size + j, load_some(evidence.summary[row] + j, n), n);
        });
      }
    });
  });
}

template <class L>
void backward(Index threads, bool is_bfloat16, Index rows, Index vocab, Index size,
              const float* embedding, const float* trust, Evidence<L> evidence,
              const void* grad_out, float* grad_embedding, float* grad_trust) {
  const float scale = std::sqrt(float(size));
  std::vector<float> weights(rows * kBlended);
  with_storage(is_bfloat16, [&](auto zero) {
    const auto grad_of = [&](Index row) {
      return (const decltype(zero)*)grad_out + row * (size + L::kSummary);
    };
    for_blocks(rows, threads, [&](Index block, Index first, Index last) {
      Features by_slot[L::kSlots] = {};
      for (Index row = first; row < last; ++row) {
        const Vec shares = weights_of<L>(evidence.hits[row], trust);
        float grad_logits[kBlended] = {};
        for (int k = 0; k < kBlended; ++k) {
          const Token token = evidence.candidates[row][k];
          if (token < 0 || token >= vocab) continue;
          Vec along = {};
          for_lanes(size, LANES(j, n) {
            const Vec vector = load_some(embedding + token * size + j, n);
            along += load_some(grad_of(row) + j, n) * vector;
          });
          weights[row * kBlended + k] = scale * shares[k];
          grad_logits[k] = scale * sum(along) * shares[k] * (1 - shares[k]);
        }
        for_hits_of_four(evidence.hits[row], [&](int k, int slot, Features features) {
          by_slot[slot] += grad_logits[k] * features;
        });
      }
      std::memcpy(grad_trust + block * L::kFeatures, by_slot, sizeof by_slot);
    });
    // Each token's sum belongs to one thread, and goes in the order of the rows.
    parallel_for(threads, threads, [&](Index part) {
      for (Index row = 0; row < rows; ++row)
        for (int k = 0; k < kBlended; ++k) {
          const Token token = evidence.candidates[row][k];
          if (token < 0 || token >= vocab || token % std::uint32_t(threads) != part) continue;
          float* const to = grad_embedding + token * size;
          for_lanes(size, LANES(j, n) {
            const Vec share = weights[row * kBlended + k] * load_some(grad_of(row) + j, n);
            store_some(to + j, load_some(to + j, n) + share, n);
          });
        }
    });
  });
}

}  // namespace

// Each row of `out` has `size` values of the blend, and then the summary.
EXPORT void recall_blend_forward(Index threads, Index spec, Index is_bfloat16, Index rows,
                                 Index vocab, Index size, const float* embedding,
                                 const float* trust, const Token* candidates, const Hit* hits,
                                 const float* summary, void* out) {
  with_layout(spec, [&](auto layout) {
    forward<decltype(layout)>(threads, is_bfloat16, rows, vocab, size, embedding, trust,
                              {candidates, hits, summary, nullptr}, out);
  });
}

// Adds to `grad_embedding`, and writes one row of `grad_trust` for each block of rows.
EXPORT void recall_blend_backward(Index threads, Index spec, Index is_bfloat16, Index rows,
                                  Index vocab, Index size, const float* embedding,
                                  const float* trust, const Token* candidates, const Hit* hits,
                                  const void* grad_out, float* grad_embedding, float* grad_trust) {
  with_layout(spec, [&](auto layout) {
    backward<decltype(layout)>(threads, is_bfloat16, rows, vocab, size, embedding, trust,
                               {candidates, hits, nullptr, nullptr}, grad_out, grad_embedding,
                               grad_trust);
  });
}

}  // namespace fastweight
