// Products of 8-bit weights with 16-bit activations. A language model's activations have outliers,
// which eight bits would need a scale for every few of. The sums are integers, and so exact.
#pragma once

#include <cmath>

#include "common/parallel.h"

namespace fastweight {

typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::int16_t Shorts __attribute__((vector_size(2 * kLanes)));

constexpr Index kPanel = 32;

// Both sizes are multiples of kPanel. The values are [outputs / kPanel][inputs / 2][kPanel][2].
struct QuantisedMatrix {
  const std::int8_t* values;
  const float* scales;
  Index outputs, inputs;

  QuantisedMatrix layer(Index number) const {
    return {values + number * outputs * inputs, scales + number * outputs, outputs, inputs};
  }
};

INLINE Vec rounded(Vec x) { return (x + 12582912.0f) - 12582912.0f; }

INLINE float largest(Vec x) {
  float most = x[0];
  for (int i = 1; i < kLanes; ++i) most = std::max(most, x[i]);
  return most;
}

// Gives the scale, which is the finest with which no sum of products can overflow.
inline float quantise(const float* row, Index size, std::int16_t* out) {
  Vec most = {}, total = {};
  for (Index i = 0; i < size; i += kLanes) {
    const Vec x = (Vec)((Bits)load(row + i) & 0x7fffffff);
    most = x > most ? x : most, total += x;
  }
  const float scale = std::max({sum(total) / 1.6e7f, largest(most) / 32767, 1e-30f});
  for (Index i = 0; i < size; i += kLanes) {
    const Ints whole = __builtin_convertvector(rounded(load(row + i) * (1 / scale)), Ints);
    const Shorts narrow = __builtin_convertvector(whole, Shorts);
    std::memcpy(out + i, &narrow, sizeof narrow);
  }
  return scale;
}

// Each lane holds two 16-bit numbers.
INLINE Ints load_pairs(const std::int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from));
#elif defined(__aarch64__)
  return (Ints)vmovl_s8(vld1_s8(from));
#else
  typedef std::int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  typedef std::int16_t Pairs __attribute__((vector_size(4 * kLanes)));
  Bytes bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return (Ints) __builtin_convertvector(bytes, Pairs);
#endif
}

// In each lane, a sum of the products of pairs.
#if defined(__aarch64__)
struct PairSums {  // NEON adds neighbours slowly, so that is left to the end.
  int32x4_t low = {}, high = {};

  INLINE void add(Ints a, Ints b) {
    low = vmlal_s16(low, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    high = vmlal_high_s16(high, (int16x8_t)a, (int16x8_t)b);
  }
  INLINE Ints total() const { return (Ints)vpaddq_s32(low, high); }
};
#else
struct PairSums {
  Ints sums = {};

  INLINE void add(Ints a, Ints b) {
#if defined(__AVX512F__)
    sums += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    sums += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    sums += ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
  }
  INLINE Ints total() const { return sums; }
};
#endif

struct QuantisedProduct {
  QuantisedMatrix matrix;
  const std::int16_t* inputs;
  const float* input_scales;
  float* out;
  bool adds;

  void run(Index threads, Index rows) const {
    constexpr int kRows = kLanes == 16 ? 12 : 5;
    const Index tiles = parts_of(rows, kRows);
    parallel_for(matrix.outputs / kPanel, threads, [&](Index panel) {
      for (Index i = 0; i < tiles; ++i)
        some_rows<kRows>(panel, rows * i / tiles, rows * (i + 1) / tiles - rows * i / tiles);
    });
  }

 private:
  template <int Rows>
  void some_rows(Index panel, Index first, Index count) const {
    if constexpr (Rows > 1)
      if (count < Rows) return some_rows<Rows - 1>(panel, first, count);
    constexpr int kWide = Rows <= 2 && kLanes == 8 ? 4 : 2;
    for (Index column = 0; column < kPanel; column += kWide * kLanes)
      tile<Rows, kWide>(panel * kPanel, column, first);
  }

  template <int Rows, int Wide>
  __attribute__((noinline)) void tile(Index start, Index column, Index first) const {
    const Index size = matrix.inputs;
    const std::int8_t* weights = matrix.values + start * size + 2 * column;
    const std::int16_t* x = inputs + first * size;
    PairSums sums[Rows][Wide];
    for (Index k = 0; k < size; k += 2, weights += 2 * kPanel) {
      __builtin_prefetch(weights + 4096);
      Ints pairs[Wide];
#pragma GCC unroll 4
      for (int j = 0; j < Wide; ++j) pairs[j] = load_pairs(weights + 2 * kLanes * j);
#pragma GCC unroll 12
      for (int i = 0; i < Rows; ++i) {
        const Ints pair = (Ints)broadcast_bits((const float*)(x + i * size + k));
#pragma GCC unroll 4
        for (int j = 0; j < Wide; ++j) sums[i][j].add(pairs[j], pair);
      }
    }
    const std::uint32_t kept = -std::uint32_t{adds};
#pragma GCC unroll 12
    for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < Wide; ++j) {
        const Index at = start + column + j * kLanes;
        float* to = out + (first + i) * matrix.outputs + at;
        const Vec scale = load(matrix.scales + at) * input_scales[first + i];
        // With a branch here, only some tiles would get a fused multiply-add, and other bits.
        const Vec before = (Vec)((Bits)load(to) & kept);
        store(to, __builtin_convertvector(sums[i][j].total(), Vec) * scale + before);
      }
  }
};

}  // namespace fastweight
