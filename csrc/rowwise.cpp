// The steps between the matrix products, each in one pass over memory. See portable.py.
#include <cmath>

#include "parallel.h"

namespace fastweight {
namespace {

constexpr float kNormEpsilon = 1e-5f;
// Rows are dealt out in blocks of a fixed size, so that sums do not depend on the thread count.
constexpr Index kBlock = 64;

template <class Body>
void for_blocks(Index rows, Index threads, const Body& body) {
  parallel_for((rows + kBlock - 1) / kBlock, threads, [&](Index block) {
    body(block, block * kBlock, std::min(rows, (block + 1) * kBlock));
  });
}

// Calls body(offset, lanes) along a row. All but the last call know at compile time that they are full.
template <class Body>
INLINE void along(Index size, const Body& body) {
  Index j = 0;
  for (; j + kLanes <= size; j += kLanes) body(j, kLanes);
  if (j < size) body(j, size - j);
}

#define LANES(j, n) [&](Index j, Index n) __attribute__((always_inline))

INLINE Bits lane_numbers() {
  Bits numbers = {};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// The mask is a hash of the seed and the position, so the backward pass needs no copy of it.
struct Dropout {
  std::uint32_t seed, threshold;
  float scale;

  Dropout(double probability, Index key)
      : seed(key), threshold(probability * 4294967296.0), scale(1 / (1 - probability)) {}

  INLINE Vec operator()(Vec x, Index position) const {
    if (threshold == 0) return x;
    Bits hash = (lane_numbers() + std::uint32_t(position)) * 0x9e3779b1u + seed;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    return hash >= threshold ? x * scale : Vec{};
  }
};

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
        along(size, LANES(j, n) {
          Vec x = dropout(load_some((const T*)branch + at + j, n), at + j);
          if (stream) x += load_some(stream + at + j, n);
          store_some(total + at + j, x, n);
          squares += x * x;
        });
        const float inverse = inverse_rms[row] = 1 / std::sqrt(sum(squares) / size + kNormEpsilon);
        along(size, LANES(j, n) {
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
        along(size, LANES(j, n) {
          const Vec product = load_some((const T*)grad_normed + at + j, n) *
                              load_some(total + at + j, n) * inverse;
          store_some(block_grad + j, load_some(block_grad + j, n) + product, n);
          terms += product * load_some(weight + j, n);
        });
        const float shrink = sum(terms) / size * inverse;
        along(size, LANES(j, n) {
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

// x = relu(x)², in place.
EXPORT void squared_relu_forward(Index threads, Index is_bfloat16, Index rows, Index size,
                                 void* values) {
  with_storage(is_bfloat16, [&](auto zero) {
    for_blocks(rows, threads, [&](Index, Index first, Index last) {
      auto* block = (decltype(zero)*)values + first * size;
      along((last - first) * size, LANES(j, n) {
        const Vec x = load_some(block + j, n);
        store_some(block + j, x <= 0.0f ? Vec{} : x * x, n);
      });
    });
  });
}

// In place on `gradient`. The slope comes from the output, so the input need not be kept.
EXPORT void squared_relu_backward(Index threads, Index is_bfloat16, Index rows, Index size,
                                  const void* outputs, void* gradient) {
  with_storage(is_bfloat16, [&](auto zero) {
    using T = decltype(zero);
    for_blocks(rows, threads, [&](Index, Index first, Index last) {
      T* block = (T*)gradient + first * size;
      along((last - first) * size, LANES(j, n) {
        Vec root = load_some((const T*)outputs + first * size + j, n);
        for (int i = 0; i < kLanes; ++i) root[i] = __builtin_sqrtf(root[i]);
        store_some(block + j, 2.0f * root * load_some(block + j, n), n);
      });
    });
  });
}

// Writes each row's loss and, if asked, replaces its logits with their gradient.
// A negative target has no loss, and one past the vocabulary has a loss of NaN.
EXPORT void cross_entropy(Index threads, Index is_bfloat16, Index rows, Index size,
                          Index with_gradient, const Index* targets, void* logits, float* losses) {
  with_storage(is_bfloat16, [&](auto zero) {
    const Index parts = std::min(rows, threads);
    parallel_for(parts, threads, [&](Index part) {
      std::vector<float> weights(size + kLanes);
      for (Index row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
        auto* values = (decltype(zero)*)logits + row * size;
        const Index target = targets[row];
        if (target < 0 || target >= size) {
          losses[row] = target < 0 ? 0 : NAN;
          std::fill_n(values, size, zero);
          continue;
        }
        const float chosen = widen(values[target]);
        Vec highest = splat(chosen), total = {};
        along(size, LANES(j, n) {
          const Vec x = load_some(values + j, n);
          highest = (lane_numbers() < std::uint32_t(n)) & (x > highest) ? x : highest;
        });
        float top = chosen;
        for (int i = 0; i < kLanes; ++i) top = std::max(top, highest[i]);
        along(size, LANES(j, n) {
          const Vec weight = exp(load_some(values + j, n) - top);
          store(&weights[j], weight);
          total += lane_numbers() < std::uint32_t(n) ? weight : Vec{};
        });
        const float normaliser = sum(total);
        losses[row] = std::log(normaliser) + (top - chosen);
        if (!with_gradient) continue;
        const float inverse = 1 / normaliser;
        along(size, LANES(j, n) { store_some(values + j, load(&weights[j]) * inverse, n); });
        narrow(values + target, weights[target] * inverse - 1);
      }
    });
  });
}

}  // namespace fastweight
