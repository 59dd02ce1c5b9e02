// The float32 matrix product, for the processors where torch's libraries are slow.
// A block of the right factor is packed to fit the second cache, and the left one streams past it.
#include <memory>

#include "common/parallel.h"

namespace fastweight {
namespace {

constexpr Index kTileRows = 6, kTileColumns = 2 * kLanes;
constexpr Index kMostDepth = 256, kMostColumns = 256;

struct Sizes {
  Index rows, inner, columns;
};

// Some rows and columns of the right factor, as panels of kTileColumns, each row after row.
struct alignas(64) Block {
  float values[kMostDepth * kMostColumns];
  Index depth, columns;

  float* at(Index k, Index j) {
    return values + (j / kTileColumns * depth + k) * kTileColumns + j % kTileColumns;
  }

  void pack(const float* b, bool is_transposed, Index stride) {
    if (columns % kTileColumns)
      std::fill_n(at(0, columns - columns % kTileColumns), depth * kTileColumns, 0.0f);
    if (is_transposed) {
      for (Index j = 0; j < columns; ++j) {
        float* to = at(0, j);
        for (Index k = 0; k < depth; ++k) to[k * kTileColumns] = b[j * stride + k];
      }
    } else {
      for (Index k = 0; k < depth; ++k)
        for (Index j = 0; j < columns; j += kLanes)
          store(at(k, j), load_some(b + k * stride + j, columns - j));
    }
  }
};

template <int Rows>
void multiply_rows(const Sizes& whole, const float* a, Block& block, bool adds, float* out) {
  const Index depth = block.depth, columns = block.columns, stride = whole.inner;
  const Index panels = parts_of(columns, kTileColumns);
  for (Index panel = 0; panel < panels; ++panel) {
    const Index first = panel * kTileColumns;
    const float* b = block.at(0, first);
    for (Index i = panel; i < Rows; i += panels) prefetch(a + (Rows + i) * stride, depth);
    for (int i = 0; i < Rows; ++i) prefetch(out + i * whole.columns + first + kTileColumns, 1);

    Vec tile[Rows][2] = {};
#pragma GCC unroll 4
    for (Index k = 0; k < depth; ++k) {
      const Vec left = load(b + k * kTileColumns), right = load(b + k * kTileColumns + kLanes);
      for (int i = 0; i < Rows; ++i) {
        tile[i][0] += a[i * stride + k] * left;
        tile[i][1] += a[i * stride + k] * right;
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Index column = first + half * kLanes, lanes = columns - column;
        if (lanes <= 0) continue;
        float* to = out + i * whole.columns + column;
        store_some(to, adds ? load_some(to, lanes) + tile[i][half] : tile[i][half], lanes);
      }
  }
}

constexpr decltype(&multiply_rows<1>) kByRows[kTileRows] = {
    multiply_rows<1>, multiply_rows<2>, multiply_rows<3>,
    multiply_rows<4>, multiply_rows<5>, multiply_rows<6>};

// Fills `rows` × `columns` of the result, at whose corner the three pointers stand.
void multiply(const Sizes& whole, Index rows, Index columns, const float* a, const float* b,
              bool is_transposed, float* out) {
  const std::unique_ptr<Block> storage(new Block);
  Block& block = *storage;
  // Blocks of even size, so that a few columns or terms left over do not cost a pass of their own.
  const Index width = kTileColumns * parts_of(columns, kTileColumns * parts_of(columns, kMostColumns));
  const Index depth = parts_of(whole.inner, parts_of(whole.inner, kMostDepth));
  const Index stride = is_transposed ? whole.inner : whole.columns;
  for (Index j = 0; j < columns; j += width)
    for (Index k = 0; k < whole.inner; k += depth) {
      block.depth = std::min(depth, whole.inner - k);
      block.columns = std::min(width, columns - j);
      block.pack(b + (is_transposed ? j * stride + k : k * stride + j), is_transposed, stride);
      for (Index i = 0; i < rows; i += kTileRows)
        kByRows[std::min(kTileRows, rows - i) - 1](whole, a + i * whole.inner + k, block, k > 0,
                                                   out + i * whole.columns + j);
    }
}

}  // namespace

// out [rows, columns] = a [rows, inner] b [inner, columns], where a transposed b is stored column by
// column. No size may be zero.
EXPORT void matmul(Index threads, Index rows, Index inner, Index columns, Index is_transposed,
                   const float* a, const float* b, float* out) {
  const Sizes whole{rows, inner, columns};
  // Each thread takes a slice of the longer side, and all of the other factor.
  const bool by_rows = rows >= columns;
  const Index unit = by_rows ? kTileRows : kTileColumns, size = by_rows ? rows : columns;
  const Index slice = unit * parts_of(size, unit * threads);
  parallel_for(parts_of(size, slice), threads, [&](Index task) {
    const Index first = task * slice, count = std::min(slice, size - first);
    if (by_rows)
      multiply(whole, count, columns, a + first * inner, b, is_transposed, out + first * columns);
    else
      multiply(whole, rows, count, a, b + first * (is_transposed ? inner : 1), is_transposed,
               out + first);
  });
}

}  // namespace fastweight
