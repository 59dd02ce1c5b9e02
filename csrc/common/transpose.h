// Transposes a matrix that fits the cache.
#pragma once

#include "common/simd.h"

namespace fastweight {

// Only `height` rows and `width` columns are read, and only `lanes` values of a row are written.
INLINE void transpose_tile(const float* from, Index from_stride, Index height, Index width,
                           float* to, Index to_stride, Index lanes) {
  Vec block[kLanes];
#pragma GCC unroll 16
  for (int r = 0; r < kLanes; ++r)
    block[r] = r < height ? load_some(from + r * from_stride, width) : Vec{};
  transpose_block(block);
#pragma GCC unroll 16
  for (int c = 0; c < kLanes; ++c)
    if (c < width) store_some(to + c * to_stride, block[c], lanes);
}

// Writes the transpose of `rows` × `columns` values. Each row of the result gets `filled` values,
// of which those past `rows` are zero.
inline void transpose(const float* from, Index from_stride, Index rows, Index columns, float* to,
                      Index to_stride, Index filled) {
  if (rows % kLanes == 0 && columns % kLanes == 0) {
    for (Index i = 0; i < rows; i += kLanes)
      for (Index j = 0; j < columns; j += kLanes)
        transpose_tile(from + i * from_stride + j, from_stride, kLanes, kLanes,
                       to + j * to_stride + i, to_stride, kLanes);
    return;
  }
  for (Index i = 0; i < rows; i += kLanes)
    for (Index j = 0; j < columns; j += kLanes)
      transpose_tile(from + i * from_stride + j, from_stride, rows - i, columns - j,
                     to + j * to_stride + i, to_stride, filled - i);
}

}  // namespace fastweight
