// The residual add, dropout and the RMS norm in one pass. _ops/add_norm/portable.py defines it.
#include <cmath>

#include "add_norm/dropout.h"
#include "common/kernels.h"

namespace fastweight {
namespace {

constexpr float kNormEpsilon = 1e-5f;

}  // namespace

// total = stream + dropout(branch), normed = weight * total / rms(total). `stream` may be null.
EXPORT void add_norm_forward(Index threads, Index is_bfloat16, Index rows, Index size,
                             double probability, Index seed, const float* stream,
                             const void* branch, const float* weight, float* total, void* normed,
                             float* inverse_rms) {
  const Dropout dropout(probability, seed);
  with_storage(is_bfloat16, [&](auto zero) {
    using T = decltype(zero);
    for_blocks(rows, threads, [&](Index, Index first, Index last) {
      for (Index row = first; row < last; ++row) {
        const Index at = row * size;
        Vec squares = {};
        for_lanes(size, LANES(j, n) {
          Vec x = dropout(load_some((const T*)branch + at + j, n), at + j);
          if (stream) x += load_some(stream + at + j, n);
          store_some(total + at + j, x, n);
          squares += x * x;
        });
        const float inverse = inverse_rms[row] = 1 / std::sqrt(sum(squares) / size + kNormEpsilon);
        for_lanes(size, LANES(j, n) {
          const Vec x = load_some(total + at + j, n);
          store_some((T*)normed + at + j, x * inverse * load_some(weight + j, n), n);
        });
      }
    });
  });
}

// `grad_total` may be null. `grad_weight` [blocks, size] comes in zeroed, and the caller sums it.
EXPORT void add_norm_backward(Index threads, Index is_bfloat16, Index rows, Index size,
                              double probability, Index seed, const float* total,
                              const float* weight, const float* inverse_rms,
                              const float* grad_total, const void* grad_normed, float* grad_stream,
                              void* grad_branch, float* grad_weight) {
  const Dropout dropout(probability, seed);
  with_storage(is_bfloat16, [&](auto zero) {
    using T = decltype(zero);
    for_blocks(rows, threads, [&](Index block, Index first, Index last) {
      float* block_grad = grad_weight + block * size;
      for (Index row = first; row < last; ++row) {
        const Index at = row * size;
        const float inverse = inverse_rms[row];
        Vec terms = {};
        for_lanes(size, LANES(j, n) {
          const Vec product = load_some((const T*)grad_normed + at + j, n) *
                              load_some(total + at + j, n) * inverse;
          store_some(block_grad + j, load_some(block_grad + j, n) + product, n);
          terms += product * load_some(weight + j, n);
        });
        const float shrink = sum(terms) / size * inverse;
        for_lanes(size, LANES(j, n) {
          Vec x = load_some((const T*)grad_normed + at + j, n) * load_some(weight + j, n);
          x = (x - shrink * load_some(total + at + j, n)) * inverse;
          if (grad_total) x += load_some(grad_total + at + j, n);
          store_some(grad_stream + at + j, x, n);
          store_some((T*)grad_branch + at + j, dropout(x, at + j), n);
        });
      }
    });
  });
}

}  // namespace fastweight
