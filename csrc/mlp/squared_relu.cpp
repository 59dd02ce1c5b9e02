// The MLP's activation. _ops/mlp/portable.py defines it.
#include "common/rows.h"

namespace fastweight {

// x = relu(x)², in place.
EXPORT void squared_relu_forward(Index threads, Index is_bfloat16, Index rows, Index size,
                                 void* values) {
  with_storage(is_bfloat16, [&](auto zero) {
    for_blocks(rows, threads, [&](Index, Index first, Index last) {
      auto* block = (decltype(zero)*)values + first * size;
      for_lanes((last - first) * size, LANES(j, n) {
        store_some(block + j, squared_relu(load_some(block + j, n)), n);
      });
    });
  });
}

// In place on `gradient`.
EXPORT void squared_relu_backward(Index threads, Index is_bfloat16, Index rows, Index size,
                                  const void* outputs, void* gradient) {
  with_storage(is_bfloat16, [&](auto zero) {
    using T = decltype(zero);
    for_blocks(rows, threads, [&](Index, Index first, Index last) {
      T* block = (T*)gradient + first * size;
      for_lanes((last - first) * size, LANES(j, n) {
        const Vec slope = squared_relu_slope(load_some((const T*)outputs + first * size + j, n));
        store_some(block + j, slope * load_some(block + j, n), n);
      });
    });
  });
}

}  // namespace fastweight
