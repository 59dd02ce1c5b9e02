// Vectors as wide as the instruction set that this file is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(_WIN32)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif
#define INLINE inline __attribute__((always_inline))

namespace fastweight {

using Index = std::int64_t;

constexpr Index parts_of(Index size, Index most) { return (size + most - 1) / most; }

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t HalfBits __attribute__((vector_size(2 * kLanes)));

// Activations may be stored as bfloat16. All arithmetic is float32.
struct BFloat16 {
  std::uint16_t bits;
};

// Calls `body` with a zero of the type that the activations are stored in.
template <class Body>
void with_storage(bool is_bfloat16, const Body& body) {
  is_bfloat16 ? body(BFloat16{}) : body(0.0f);
}

INLINE Vec splat(float x) { return x - Vec{}; }

// No arithmetic touches the value, whose bits need not be those of a float.
INLINE Vec broadcast_bits(const float* from) {
  std::uint32_t bits;
  std::memcpy(&bits, from, sizeof bits);
  return (Vec)(Bits{} + bits);
}

INLINE Vec load(const float* from) {
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

// A memcpy could change anything, and every pointer and size would be read again after it.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }

INLINE Vec load(const BFloat16* from) {
  HalfBits half;
  std::memcpy(&half, from, sizeof half);
  return (Vec)(__builtin_convertvector(half, Bits) << 16);
}

// In the upper half of each lane. Rounds to nearest, ties to even, as torch does.
INLINE Bits to_bfloat16(Vec x) {
  const Bits bits = (Bits)x;
  return x == x ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000;
}

INLINE void store(BFloat16* to, Vec x) {
  const HalfBits half = __builtin_convertvector(to_bfloat16(x) >> 16, HalfBits);
  std::memcpy(to, &half, sizeof half);
}

// For the end of a row: only `count` lanes are read or written.
template <class T>
INLINE Vec load_some(const T* from, Index count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  for (Index i = 0; i < count; ++i) padded[i] = from[i];
  return load(padded);
}

template <class T>
INLINE void store_some(T* to, Vec x, Index count) {
  if (count >= kLanes) return store(to, x);
  T padded[kLanes];
  store(padded, x);
  for (Index i = 0; i < count; ++i) to[i] = padded[i];
}

// Asks for `count` values to be brought as near as the second cache.
template <class T>
INLINE void prefetch(const T* from, Index count) {
  const char *bytes = (const char*)from, *last = (const char*)(from + count) - 1;
  for (; bytes < last; bytes += 64) __builtin_prefetch(bytes, 0, 2);
  __builtin_prefetch(last, 0, 2);
  asm volatile("");  // GCC drops calls to a function whose only effect is to prefetch.
}

INLINE float widen(float x) { return x; }

INLINE float widen(BFloat16 x) {
  const std::uint32_t bits = std::uint32_t{x.bits} << 16;
  float wide;
  std::memcpy(&wide, &bits, sizeof wide);
  return wide;
}

INLINE void narrow(float* to, float x) { *to = x; }
INLINE void narrow(BFloat16* to, float x) { store_some(to, splat(x), 1); }

INLINE float sum(Vec x) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  for (int width = kLanes / 8; width > 0; width /= 2)
    for (int i = 0; i < width; ++i) parts[i] += parts[i + width];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

#if defined(__AVX512F__)
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(__AVX2__)
// Crossing between a vector's halves is slow here, so only the last round of sums does it.
#define EVEN_LANES 0, 2, 8, 10, 4, 6, 12, 14
#define ODD_LANES 1, 3, 9, 11, 5, 7, 13, 15
#define LOW_HALVES 0, 1, 2, 3, 8, 9, 10, 11
#define HIGH_HALVES 4, 5, 6, 7, 12, 13, 14, 15
#else
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif
#if defined(__clang__)
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, Bits{lanes})
#endif

// Lane i of the result is the sum of row(i), for far less than kLanes separate sums would cost.
template <int Count = kLanes, class Row>
INLINE Vec sum_each(const Row& row, int first = 0) {
  if constexpr (Count == 1) {
    return row(first);
  } else {
    const Vec low = sum_each<Count / 2>(row, first);
    const Vec high = sum_each<Count / 2>(row, first + Count / 2);
#if defined(LOW_HALVES)
    if (Count == kLanes) return SHUFFLE(low, high, LOW_HALVES) + SHUFFLE(low, high, HIGH_HALVES);
#endif
    return SHUFFLE(low, high, EVEN_LANES) + SHUFFLE(low, high, ODD_LANES);
  }
}

// Swaps the rows of a square with its lanes.
INLINE void transpose_block(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int done = 2; done <= kLanes; done *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      const Vec a = rows[2 * i], b = rows[2 * i + 1];
      next[i] = SHUFFLE(a, b, EVEN_LANES), next[kLanes / 2 + i] = SHUFFLE(a, b, ODD_LANES);
#if defined(LOW_HALVES)
      if (done == kLanes)
        next[i] = SHUFFLE(a, b, LOW_HALVES), next[kLanes / 2 + i] = SHUFFLE(a, b, HIGH_HALVES);
#endif
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// A NaN stays one.
INLINE Vec clamped(Vec x, float low, float high) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // Given constants, GCC would compare and blend.
  return _mm256_min_ps(splat(high), _mm256_max_ps(splat(low), x));
#else
  x = x < low ? splat(low) : x;
  return x > high ? splat(high) : x;
#endif
}

// Good to about one part in 1e7. Arguments are clamped so that the result is a normal number.
// Each step waits for the last, so several vectors side by side take little longer than one.
template <int N>
INLINE void exponentiate(Vec (&x)[N]) {
  Vec shifted[N], series[N];
  for (int i = 0; i < N; ++i) x[i] = clamped(x[i], -87, 88);
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  for (int i = 0; i < N; ++i) shifted[i] = x[i] * 1.44269504f + 12582912.0f;
  for (int i = 0; i < N; ++i) {
    const Vec power = shifted[i] - 12582912.0f;
    x[i] = (x[i] - power * 0.693359375f) + power * 2.12194440e-4f;
    series[i] = splat(1.0f / 720);
  }
#pragma GCC unroll 6
  for (const float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    for (int i = 0; i < N; ++i) series[i] = series[i] * x[i] + coefficient;
  for (int i = 0; i < N; ++i) x[i] = series[i] * (Vec)(((Bits)shifted[i] + 127) << 23);
}

INLINE Vec exp(Vec x) {
  Vec one[1] = {x};
  exponentiate(one);
  return one[0];
}

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

INLINE Vec root(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

INLINE Vec squared_relu(Vec x) { return x <= 0.0f ? Vec{} : x * x; }

// The slope comes from the output, so the input need not be kept.
INLINE Vec squared_relu_slope(Vec output) { return 2.0f * root(output); }

}  // namespace fastweight
