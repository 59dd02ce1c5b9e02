// Attention among the tokens of a tree. A token's result has the same bits whichever others share
// its pass: they get a weight of exactly 0, and the weights are integers, whose sum has no order.
#pragma once

#include "llama/quantised_product.h"

namespace fastweight {

// A word holds two bfloat16 numbers, which lie half a head apart, as rotary positions pair them.
INLINE Vec packed(Vec low, Vec high) {
  return (Vec)(to_bfloat16(low) >> 16 | (to_bfloat16(high) & 0xffff0000));
}
INLINE Vec low_half(Vec words) { return (Vec)((Bits)words << 16); }
INLINE Vec high_half(Vec words) { return (Vec)((Bits)words & 0xffff0000); }

// Some queries that share one head of keys and values.
struct Attention {
  static constexpr int kQueries = 6, kKeys = 2 * kLanes;

  Index head;
  const float* cache;  // [slot][key, value][head / 2 words]
  const Index* slots;  // Of each column.
  Index columns;

  // `queries` and `out` are [count][head], with room up to a multiple of kQueries. `bias_of` gives
  // a query's row of 0 for the columns that it sees, and of a huge negative number for the others.
  template <class Bias>
  void run(const float* queries, Index count, const Bias& bias_of, float* out) const {
    thread_local std::vector<float> space;
    const Index stride = parts_of(columns, kKeys) * kKeys + 16;
    const Index padded = parts_of(count, kQueries) * kQueries;
    space.resize(std::max<Index>(space.size(), padded * stride + head * kKeys));
    float *weights = space.data(), *keys = weights + padded * stride;
    for (Index first = 0; first < columns; first += kKeys) {
      transpose_keys(first, keys);
      for (Index q = 0; q < count; q += kQueries)
        score(queries + q * head, keys, weights + q * stride + first, stride);
    }
    for (Index q = 0; q < count; q += kQueries) {
      float inverses[kQueries] = {};
      for (Index i = q; i < std::min(count, q + kQueries); ++i)
        inverses[i - q] = 1 / soften(weights + i * stride, bias_of(i));
      for (Index word = 0; word < head / 2; word += kLanes)
        blend(weights + q * stride, stride, inverses, word, out + q * head);
    }
  }

 private:
  void transpose_keys(Index first, float* keys) const {
    for (Index part = 0; part < kKeys; part += kLanes)
      for (Index word = 0; word < head / 2; word += kLanes) {
        Vec block[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          block[i] = load(cache + slots[std::min(first + part + i, columns - 1)] * head + word);
        transpose_block(block);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          store(keys + (word + i) * kKeys + part, low_half(block[i]));
          store(keys + (head / 2 + word + i) * kKeys + part, high_half(block[i]));
        }
      }
    for (Index i = first + kKeys; i < std::min(columns, first + 2 * kKeys); ++i)
      prefetch(cache + slots[i] * head, head);
  }

  void score(const float* queries, const float* keys, float* scores, Index stride) const {
    Vec sums[kQueries][2] = {};
    for (Index d = 0; d < head; ++d) {
      const Vec a = load(keys + d * kKeys), b = load(keys + d * kKeys + kLanes);
#pragma GCC unroll 6
      for (int i = 0; i < kQueries; ++i) {
        const Vec query = splat(queries[i * head + d]);
        sums[i][0] += query * a, sums[i][1] += query * b;
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kQueries; ++i)
      store(scores + i * stride, sums[i][0]), store(scores + i * stride + kLanes, sums[i][1]);
  }

  // Gives the total of the weights. It fits an integer for contexts of up to 4,095 tokens.
  float soften(float* scores, const float* bias) const {
    Vec most = splat(-1e30f);
    for (Index i = 0; i < columns; i += kLanes) {
      const Vec x = load(scores + i) + load(bias + i);
      most = x > most ? x : most;
    }
    const float top = largest(most);
    Ints totals = {};
    for (Index i = 0; i < columns; i += kKeys) {
      Vec x[2];
      for (int j = 0; j < 2; ++j) x[j] = load(scores + i + j * kLanes) + load(bias + i + j * kLanes) - top;
      exponentiate(x);
      for (int j = 0; j < 2; ++j) {
        const Vec weight = rounded(x[j] * 524288.0f);
        store(scores + i + j * kLanes, weight);
        totals += __builtin_convertvector(weight, Ints);
      }
    }
    std::int32_t total = 0;
    for (int i = 0; i < kLanes; ++i) total += totals[i];
    return total;
  }

  void blend(const float* weights, Index stride, const float* inverses, Index word,
             float* out) const {
    Vec sums[kQueries][2] = {};
    for (Index column = 0; column < columns; ++column) {
      const Vec words = load(cache + slots[column] * head + head / 2 + word);
      const Vec low = low_half(words), high = high_half(words);
#pragma GCC unroll 6
      for (int i = 0; i < kQueries; ++i) {
        const Vec weight = splat(weights[i * stride + column]);
        sums[i][0] += weight * low, sums[i][1] += weight * high;
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kQueries; ++i) {
      store(out + i * head + word, sums[i][0] * inverses[i]);
      store(out + i * head + head / 2 + word, sums[i][1] * inverses[i]);
    }
  }
};

}  // namespace fastweight
