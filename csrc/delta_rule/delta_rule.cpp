// The gated delta rule on its own. Vectors are [B, T, H, D], gates [B, T, H], states [B, H, D, D]
// and checkpoints [B, H, chunks, D, D], all float32.
#include <memory>

#include "common/parallel.h"
#include "common/recurrence.h"

namespace fastweight {
namespace {

struct Inputs {
  const float *q, *k, *v, *rate, *forget;
  Index length, heads;

  // Where one token of one head lies, counted in vectors or gates.
  Index at(Index task, Index t) const { return (task / heads * length + t) * heads + task % heads; }

  template <int D>
  int read(Index task, Index first, Chunk<D>& chunk) const {
    const int count = std::min<Index>(kChunk, length - first);
    for (int t = 0; t < count; ++t) {
      const Index i = at(task, first + t);
      std::memcpy(chunk.q[t], q + i * D, sizeof chunk.q[t]);
      std::memcpy(chunk.k[t], k + i * D, sizeof chunk.k[t]);
      std::memcpy(chunk.v[t], v + i * D, sizeof chunk.v[t]);
      chunk.rate[t] = rate[i];
      chunk.forget[t] = forget[i];
    }
    return count;
  }
};

}  // namespace

// `state` is updated in place. `checkpoints` may be null when no backward pass will follow.
EXPORT void delta_rule_forward(Index threads, Index batch, Index length, Index heads, Index size,
                               const float* q, const float* k, const float* v, const float* rate,
                               const float* forget, float* state, float* out, float* checkpoints) {
  const Inputs inputs{q, k, v, rate, forget, length, heads};
  with_head_size(size, [&](auto head_size) {
    constexpr int D = head_size;
    parallel_for(batch * heads, threads, [&](Index task) {
      Chunk<D> chunk = {};
      Matrix<D> current;
      std::memcpy(&current, state + task * D * D, sizeof current);
      for (Index c = 0; c < count_chunks(length); ++c) {
        if (checkpoints)
          std::memcpy(checkpoints + (task * count_chunks(length) + c) * D * D, &current,
                      sizeof current);
        const int count = inputs.read(task, c * kChunk, chunk);
        chunk_forward<D, false>(chunk, count, &current);
        for (int t = 0; t < count; ++t)
          std::memcpy(out + inputs.at(task, c * kChunk + t) * D, chunk.out[t], sizeof chunk.out[t]);
      }
      std::memcpy(state + task * D * D, &current, sizeof current);
    });
  });
}

// `grad_state` comes in for the final state and goes out for the initial one.
EXPORT void delta_rule_backward(Index threads, Index batch, Index length, Index heads, Index size,
                                const float* q, const float* k, const float* v, const float* rate,
                                const float* forget, const float* checkpoints,
                                const float* grad_out, float* grad_state, float* grad_q,
                                float* grad_k, float* grad_v, float* grad_rate,
                                float* grad_log_forget) {
  const Inputs inputs{q, k, v, rate, forget, length, heads};
  with_head_size(size, [&](auto head_size) {
    constexpr int D = head_size;
    parallel_for(batch * heads, threads, [&](Index task) {
      Chunk<D> chunk = {}, grad;
      Matrix<D> grad_current;
      const std::unique_ptr<Matrix<D>[]> states(new Matrix<D>[kChunk + 1]);
      std::memcpy(&grad_current, grad_state + task * D * D, sizeof grad_current);
      for (Index c = count_chunks(length) - 1; c >= 0; --c) {
        std::memcpy(&states[0], checkpoints + (task * count_chunks(length) + c) * D * D,
                    sizeof states[0]);
        const int count = inputs.read(task, c * kChunk, chunk);
        chunk_forward<D, true>(chunk, count, states.get());
        for (int t = 0; t < count; ++t)
          std::memcpy(grad.out[t], grad_out + inputs.at(task, c * kChunk + t) * D,
                      sizeof grad.out[t]);
        chunk_backward<D>(chunk, count, states.get(), grad, grad_current);
        for (int t = 0; t < count; ++t) {
          const Index i = inputs.at(task, c * kChunk + t);
          std::memcpy(grad_q + i * D, grad.q[t], sizeof grad.q[t]);
          std::memcpy(grad_k + i * D, grad.k[t], sizeof grad.k[t]);
          std::memcpy(grad_v + i * D, grad.v[t], sizeof grad.v[t]);
          grad_rate[i] = grad.rate[t];
          grad_log_forget[i] = grad.forget[t];
        }
      }
      std::memcpy(grad_state + task * D * D, &grad_current, sizeof grad_current);
    });
  });
}

}  // namespace fastweight
