// Muon's orthogonalisation of small matrices, one matrix to a thread. It computes what
// _ops/newton_schulz/portable.py does, but forms only half of each symmetric product and stays in
// the cache.
#include <cmath>

#include "common/kernels.h"
#include "common/parallel.h"
#include "common/transpose.h"

namespace fastweight {
namespace {

constexpr float kA = 3.4445f, kB = -4.7750f, kC = 2.0315f;
constexpr Index kTileRows = kRegisters / 4, kTileColumns = 2 * kLanes;

// Padded with zeros to whole tiles. The extra stride keeps rows out of each other's cache sets.
struct Padded {
  const Index rows, columns, stride;
  std::vector<float> storage;
  float* data;

  Padded(Index r, Index c)
      : rows(round_up(r)), columns(round_up(c)), stride(columns + 16), storage(rows * stride + 16) {
    data = storage.data() + (-reinterpret_cast<std::uintptr_t>(storage.data()) % 64) / 4;
  }
  static Index round_up(Index size) { return (size + 31) / 32 * 32; }
  float& operator()(Index row, Index column) const { return data[row * stride + column]; }
};

// Copies the upper triangle onto the lower one.
void mirror(Padded& x) {
  for (Index first = 0; first < x.rows; first += kLanes) {
    if (first) transpose(&x(0, first), x.stride, first, kLanes, &x(first, 0), x.stride, first);
    for (Index row = first + 1; row < first + kLanes; ++row)
      for (Index column = first; column < row; ++column) x(row, column) = x(column, row);
  }
}

enum Form { kGeneral, kSymmetric, kGram };

// out = a b, or a'b for kGram. Unless kGeneral, the result is known to be symmetric.
template <Form form>
void multiply(const Padded& a, const Padded& b, Padded& out) {
  for (Index row = 0; row < out.rows; row += kTileRows)
    for (Index column = form == kGeneral ? 0 : row / kTileColumns * kTileColumns;
         column < out.columns; column += kTileColumns) {
      Vec tile[kTileRows][2] = {};
      for (Index k = 0; k < b.rows; ++k) {
        const Vec left = load(&b(k, column)), right = load(&b(k, column + kLanes));
        for (Index i = 0; i < kTileRows; ++i) {
          const float x = form == kGram ? a(k, row + i) : a(row + i, k);
          tile[i][0] += x * left;
          tile[i][1] += x * right;
        }
      }
      for (Index i = 0; i < kTileRows; ++i)
        for (int half = 0; half < 2; ++half)
          store(&out(row + i, column + half * kLanes), tile[i][half]);
    }
  if (form != kGeneral) mirror(out);
}

void orthogonalise(float* matrix, Index rows, Index columns) {
  const bool tall = rows >= columns;
  const Index length = std::max(rows, columns), size = std::min(rows, columns);
  Padded first(length, size), second(length, size);
  Padded gram(size, size), factor(size, size), scratch(size, size), product(size, size);
  Padded *x = &first, *next = &second;
  if (tall)
    for (Index r = 0; r < rows; ++r) std::copy_n(matrix + r * columns, columns, &first(r, 0));
  else
    transpose(matrix, columns, rows, columns, first.data, first.stride, rows);

  Vec squares = {};
  for (Index i = 0; i < x->rows * x->stride; i += kLanes) squares += load(x->data + i) * load(x->data + i);
  const float scale = 1 / std::max(std::sqrt(sum(squares)), 1e-12f);
  for (Index i = 0; i < x->rows * x->stride; ++i) x->data[i] *= scale;

  const Index cells = gram.rows * gram.stride;
  const bool oblong = 2 * length > 3 * size;
  for (const int steps : oblong ? std::vector<int>{2, 3} : std::vector<int>(5, 1)) {
    multiply<kGram>(*x, *x, gram);
    for (int step = 0; step < steps; ++step) {
      multiply<kSymmetric>(gram, gram, factor);
      for (Index i = 0; i < cells; ++i) factor.data[i] = kB * gram.data[i] + kC * factor.data[i];
      for (Index i = 0; i < size; ++i) factor(i, i) += kA;
      if (step > 0) multiply<kSymmetric>(product, factor, scratch);
      std::copy_n(step > 0 ? scratch.data : factor.data, cells, product.data);
      if (step + 1 == steps) break;
      multiply<kSymmetric>(factor, gram, scratch);
      multiply<kSymmetric>(scratch, factor, gram);
    }
    multiply<kGeneral>(*x, product, *next);
    std::swap(x, next);
  }
  if (tall)
    for (Index r = 0; r < rows; ++r) std::copy_n(&(*x)(r, 0), columns, matrix + r * columns);
  else
    transpose(x->data, x->stride, columns, rows, matrix, columns, columns);
}

}  // namespace

// In place. Each row of `table` is a matrix's address, rows and columns.
EXPORT void orthogonalise_all(Index threads, Index count, const Index* table) {
  parallel_queue(count, threads, [&](Index i) {
    orthogonalise(reinterpret_cast<float*>(table[3 * i]), table[3 * i + 1], table[3 * i + 2]);
  });
}

}  // namespace fastweight
