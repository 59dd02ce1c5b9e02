// Matrix products whose right factor is packed once and then used many times. They run on one
// thread, and are meant for factors that fit its caches.
#pragma once

#include "common/rows.h"
#include "common/transpose.h"

#if defined(__AVX512F__) && __has_include(<avx512bf16intrin.h>)
#define HAS_BFLOAT16_INSTRUCTION
namespace fastweight {
bool has_bfloat16_instruction();
}
#endif

namespace fastweight::packed {

// A tile's sums stay in registers. NEON has 32, and needs over 16 to keep four multipliers busy.
#if defined(__aarch64__)
constexpr int kTileRows = 6, kTileVectors = 4;
#else
constexpr int kTileRows = kLanes == 16 ? 8 : 6, kTileVectors = 2;
#endif
constexpr Index kPanelColumns = kTileVectors * kLanes;
// Of the right factor, so much stays in the second cache while the left one passes it.
constexpr Index kBlockWords = 1 << 15;

// In bfloat16, each 32-bit word of a factor holds two of its terms, which lie half the depth apart.
enum Arithmetic { kFloat32, kBFloat16, kEmulatedBFloat16 };

inline Arithmetic arithmetic_for(bool is_bfloat16) {
#if defined(HAS_BFLOAT16_INSTRUCTION)
  if (is_bfloat16 && has_bfloat16_instruction()) return kBFloat16;
#endif
  return is_bfloat16 ? kEmulatedBFloat16 : kFloat32;
}

INLINE Vec paired([[maybe_unused]] Arithmetic arithmetic, Vec high, Vec low) {
#if defined(HAS_BFLOAT16_INSTRUCTION)
  if (arithmetic == kBFloat16) {
    __m512i halves;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(high), "v"(low));
    return (Vec)_mm512_permutexvar_epi16((__m512i)(lane_numbers() * 0x10001 + 0x100000), halves);
  }
#endif
  return (Vec)((to_bfloat16(high) & 0xffff0000) | to_bfloat16(low) >> 16);
}

template <Arithmetic arithmetic>
INLINE void multiply_add(Vec& total, Vec a, Vec b) {
  if constexpr (arithmetic == kFloat32) {
    total += a * b;
  } else if constexpr (arithmetic == kEmulatedBFloat16) {
    total += (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000);
    total += (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
  } else {  // As assembly it needs no compiler flag, so one library serves all of AVX-512.
#if defined(HAS_BFLOAT16_INSTRUCTION)
    Vec own = total;  // An element of an array as the operand would keep the whole array in memory.
    asm("vdpbf16ps %2, %1, %0" : "+v"(own) : "v"(a), "v"(b));
    total = own;
#endif
  }
}

// Where a matrix lies. If it is transposed, `stride` leads from one column to the next.
struct View {
  const float* values;
  Index stride;
  bool is_transposed = false;
};

// What becomes of a product and of the value that lay in its place.
enum Finish { kStore, kAdd, kSquaredRelu, kSquaredReluBackward };

struct Result {
  float* values;
  Index stride;
  Finish finish = kStore;
};

// A right factor, as panels of kPanelColumns that each lie row after row.
class Right {
 public:
  Right(Arithmetic arithmetic, Index most_depth, Index most_columns)
      : arithmetic_(arithmetic), words_(most_depth * (most_columns + kPanelColumns)) {}

  void pack(View from, Index depth, Index columns) {
    depth_ = depth, columns_ = columns;
    for (Index first = 0; first < columns; first += kPanelColumns) {
      float* const to = panel(first);
      for (Index j = first; j < first + kPanelColumns; j += kLanes)
        pack_lanes(from, j, to + j - first);
      if (arithmetic_ == kFloat32) continue;
      const Index half = words_deep() * kPanelColumns, whole = depth * kPanelColumns;
      for (Index i = 0; i < half; i += kLanes) {
        const Vec low = i + half < whole ? load(to + i + half) : Vec{};
        store(to + i, paired(arithmetic_, load(to + i), low));
      }
    }
  }

  Arithmetic arithmetic() const { return arithmetic_; }
  Index depth() const { return depth_; }
  Index words_deep() const { return arithmetic_ == kFloat32 ? depth_ : (depth_ + 1) / 2; }
  Index columns() const { return columns_; }
  float* panel(Index first_column) const { return words_ + first_column * depth_; }

 private:
  void pack_lanes(View from, Index column, float* to) const {
    const Index lanes = columns_ - column, depth = depth_;
    if (lanes <= 0) {
      for (Index k = 0; k < depth; ++k) store(to + k * kPanelColumns, Vec{});
    } else if (from.is_transposed) {
      transpose(from.values + column * from.stride, from.stride, std::min<Index>(lanes, kLanes),
                depth, to, kPanelColumns, kLanes);
    } else {
      for (Index k = 0; k < depth; ++k)
        store(to + k * kPanelColumns, load_some(from.values + k * from.stride + column, lanes));
    }
  }

  const Arithmetic arithmetic_;
  const Floats words_;
  Index depth_ = 0, columns_ = 0;
};

INLINE Vec finished(Finish finish, Vec product, const float* before) {
  if (finish == kAdd) return load(before) + product;
  if (finish == kSquaredRelu) return squared_relu(product);
  return finish == kStore ? product : squared_relu_slope(load(before)) * product;
}

// The end of a row, which is rare enough to be slow.
inline __attribute__((noinline)) void finish_some(Finish finish, Vec product, float* to,
                                                  Index lanes) {
  float before[kLanes] = {};
  if (finish == kAdd || finish == kSquaredReluBackward) std::copy_n(to, lanes, before);
  store_some(to, finished(finish, product, before), lanes);
}

template <Finish finish, int Rows>
INLINE void finish_tile(const Vec (&tile)[Rows][kTileVectors], float* to, Index stride) {
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i, to += stride)
#pragma GCC unroll 4
    for (int j = 0; j < kTileVectors; ++j)
      store(to + j * kLanes, finished(finish, tile[i][j], to + j * kLanes));
}

// Some rows of the result, from `row` on and in the columns from `first` to `stop`.
template <Arithmetic arithmetic, int Rows>
__attribute__((noinline)) void multiply_rows(View left, const Right& right, Result out, Index row,
                                             Index first, Index stop) {
  const Index row_step = left.is_transposed ? 1 : left.stride;
  const Index depth_step = left.is_transposed ? left.stride : 1, depth = right.words_deep();
  for (Index column = first; column < stop; column += kPanelColumns) {
    const float *a = left.values + row * row_step, *b = right.panel(column);
    float* const to = out.values + row * out.stride + column;
    for (int i = 0; i < Rows; ++i) __builtin_prefetch(to + i * out.stride + kPanelColumns - 1, 1);
    Vec tile[Rows][kTileVectors] = {};
#pragma GCC unroll 4
    for (Index k = 0; k < depth; ++k, a += depth_step, b += kPanelColumns) {
      Vec factors[kTileVectors];
#pragma GCC unroll 4
      for (int j = 0; j < kTileVectors; ++j) factors[j] = load(b + j * kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const Vec term = broadcast_bits(a + i * row_step);
#pragma GCC unroll 4
        for (int j = 0; j < kTileVectors; ++j)
          multiply_add<arithmetic>(tile[i][j], term, factors[j]);
      }
    }
    if (const Index lanes = stop - column; lanes < kPanelColumns) {
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
        for (int j = 0; j < kTileVectors; ++j)
          if (j * kLanes < lanes)
            finish_some(out.finish, tile[i][j], to + i * out.stride + j * kLanes,
                        std::min<Index>(kLanes, lanes - j * kLanes));
    } else if (out.finish == kStore) {
      finish_tile<kStore>(tile, to, out.stride);
    } else if (out.finish == kAdd) {
      finish_tile<kAdd>(tile, to, out.stride);
    } else if (out.finish == kSquaredRelu) {
      finish_tile<kSquaredRelu>(tile, to, out.stride);
    } else {
      finish_tile<kSquaredReluBackward>(tile, to, out.stride);
    }
  }
}

template <Arithmetic arithmetic>
void multiply_words(View left, Index rows, const Right& right, Result out) {
  const Index panels = parts_of(right.columns(), kPanelColumns);
  const Index blocks = parts_of(panels * kPanelColumns * right.words_deep(), kBlockWords);
  const Index width = kPanelColumns * parts_of(panels, blocks);
  for (Index first = 0; first < right.columns(); first += width) {
    const Index stop = std::min(first + width, right.columns());
    Index row = 0;
    for (; rows - row >= kTileRows && (kTileRows == 8 || rows - row != 8); row += kTileRows)
      multiply_rows<arithmetic, kTileRows>(left, right, out, row, first, stop);
    for (; rows - row >= 4; row += 4)
      multiply_rows<arithmetic, 4>(left, right, out, row, first, stop);
    for (; row < rows; ++row) multiply_rows<arithmetic, 1>(left, right, out, row, first, stop);
  }
}

// A left factor in bfloat16, written to `words`.
inline View paired(Arithmetic arithmetic, View from, Index rows, Index depth, float* words) {
  const Index half = (depth + 1) / 2;
  const auto [lines, width] = from.is_transposed ? std::pair(half, rows) : std::pair(rows, half);
  const Index stride = parts_of(width, kLanes) * kLanes + kLanes;
  for (Index line = 0; line < lines; ++line) {
    const float* const high = from.values + line * from.stride;
    const Index to_low = from.is_transposed ? half * from.stride : half;
    const Index lows = !from.is_transposed ? depth - half : line + half < depth ? width : 0;
    for_lanes(
        width, LANES(j, n) {
          const Vec low = j < lows ? load_some(high + to_low + j, lows - j) : Vec{};
          store(words + line * stride + j, paired(arithmetic, load_some(high + j, n), low));
        });
  }
  return {words, stride, from.is_transposed};
}

// The memory that `multiply` needs for a left factor of these sizes, in either order.
inline Index scratch_size(Arithmetic arithmetic, Index rows, Index depth) {
  return arithmetic == kFloat32 ? 0 : (rows + 4 * kLanes + 2) * (depth + 4 * kLanes + 2) / 2;
}

// out [rows, columns] = left [rows, depth] right [depth, columns].
inline void multiply(View left, Index rows, const Right& right, Result out, float* scratch) {
  if (right.arithmetic() == kFloat32) return multiply_words<kFloat32>(left, rows, right, out);
  left = paired(right.arithmetic(), left, rows, right.depth(), scratch);
#if defined(HAS_BFLOAT16_INSTRUCTION)
  if (right.arithmetic() == kBFloat16) return multiply_words<kBFloat16>(left, rows, right, out);
#endif
  multiply_words<kEmulatedBFloat16>(left, rows, right, out);
}

}  // namespace fastweight::packed
