// Small matrices that stay in the cache, and their products.
#pragma once

#include <algorithm>
#include <vector>

#include "common/transpose.h"

namespace fastweight::ttt {

constexpr Index whole_vectors(Index size) { return (size + kLanes - 1) / kLanes * kLanes; }

// Calls body(feature, t) for each vector of activations, whose lanes are the tokens from t on.
template <class Body>
INLINE void for_features(Index features, Index tokens, const Body& body) {
  for (Index t = 0; t < tokens; t += kLanes)
#pragma GCC unroll 2
    for (Index i = 0; i < features; ++i) body(i, t);
}

class Matrix {
 public:
  // Rows that lie a multiple of 512 bytes apart would compete for a few sets of the cache.
  Matrix(Index height, Index width)
      : rows(height),
        columns(width),
        stride(whole_vectors(width) + (width % 128 ? 0 : 16)),
        data_(rows * stride / kLanes) {}

  float* operator[](Index row) { return reinterpret_cast<float*>(data_.data()) + row * stride; }
  const float* operator[](Index row) const { return const_cast<Matrix&>(*this)[row]; }

  // The vector that begins at `column`, which is a multiple of kLanes.
  INLINE Vec& operator()(Index row, Index column) { return *(Vec*)((*this)[row] + column); }
  INLINE Vec operator()(Index row, Index column) const { return load((*this)[row] + column); }

  void clear() { std::fill(data_.begin(), data_.end(), Vec{}); }

  // Calls body(row, column) for each vector, in the order of memory.
  template <class Body>
  INLINE void each(const Body& body) const {
    for (Index i = 0; i < rows; ++i)
      for (Index j = 0; j < columns; j += kLanes) body(i, j);
  }

  // These three move between a matrix and its rows laid end to end.
  void read(const float* from) {
    each([&](Index i, Index j) {
      (*this)(i, j) = load_some(from + i * columns + j, columns - j);
    });
  }

  void write(float* to) const {
    each([&](Index i, Index j) {
      store_some(to + i * columns + j, (*this)(i, j), columns - j);
    });
  }

  void add_to(float* to) const {
    each([&](Index i, Index j) {
      float* cell = to + i * columns + j;
      store_some(cell, load_some(cell, columns - j) + (*this)(i, j), columns - j);
    });
  }

  // Becomes the transpose of the first `height` rows and `width` columns of `other`.
  const Matrix& transpose_of(const Matrix& other, Index height, Index width) {
    transpose(other[0], other.stride, height, width, (*this)[0], stride, whole_vectors(height));
    return *this;
  }

  Index rows, columns, stride;

 private:
  std::vector<Vec> data_;
};

// A left factor is read a number at a time, so it can be transposed for nothing.
struct Transposed {
  const Matrix& matrix;
};

struct Sizes {
  Index rows, depth, columns;
};

struct Product {
  Matrix& out;
  const Matrix* base;
  float scale;
  const Matrix &left, &right;
  Sizes sizes;

  template <bool IsTransposed, int Rows, int Vectors>
  INLINE void tile(Index row, Index column) const {
    const Index a_stride = left.stride, b_stride = right.stride;
    const float* a = IsTransposed ? left[0] + row : left[row];
    const float* b = right[0] + column;
    Vec sums[Rows][Vectors] = {};
#pragma GCC unroll 2
    for (Index k = 0; k < sizes.depth; ++k, a += IsTransposed ? a_stride : 1, b += b_stride)
      for (int i = 0; i < Rows; ++i)
        for (int j = 0; j < Vectors; ++j)
          sums[i][j] += a[IsTransposed ? i : i * a_stride] * load(b + j * kLanes);

    const Index stride = out.stride;
    const float factor = scale, *from = base ? (*base)[row] + column : nullptr;
    float* to = out[row] + column;
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 2
      for (int j = 0; j < Vectors; ++j) {
        const Index cell = i * stride + j * kLanes;
        store(to + cell, from ? load(from + cell) + factor * sums[i][j] : factor * sums[i][j]);
      }
  }

  // Tiles are as tall as the registers allow, since a short one waits for its own sums.
  template <bool IsTransposed, int Vectors>
  void strip(Index column) const {
    constexpr int kTall = Vectors == 1 || kLanes == 16 ? 8 : 6;
    Index row = 0;
    const auto left_over = [&] { return sizes.rows - row; };
    for (; left_over() >= kTall && (kTall == 8 || left_over() != 8); row += kTall)
      tile<IsTransposed, kTall, Vectors>(row, column);
    for (; left_over() >= 4; row += 4) tile<IsTransposed, 4, Vectors>(row, column);
    if (left_over() == 3) return tile<IsTransposed, 3, Vectors>(row, column);
    for (; left_over() > 0; ++row) tile<IsTransposed, 1, Vectors>(row, column);
  }

  template <bool IsTransposed>
  __attribute__((noinline)) void run() const {
    Index column = 0;
    for (; column + kLanes < sizes.columns; column += 2 * kLanes) strip<IsTransposed, 2>(column);
    if (column < sizes.columns) strip<IsTransposed, 1>(column);
  }
};

// out = base + scale · left · right. `base` is null, `out`, or a matrix of the same shape.
inline void multiply(Matrix& out, const Matrix* base, const Matrix& left, const Matrix& right,
                     Sizes sizes, float scale = 1) {
  Product{out, base, scale, left, right, sizes}.run<false>();
}

inline void multiply(Matrix& out, const Matrix* base, Transposed left, const Matrix& right,
                     Sizes sizes, float scale = 1) {
  Product{out, base, scale, left.matrix, right, sizes}.run<true>();
}

}  // namespace fastweight::ttt
