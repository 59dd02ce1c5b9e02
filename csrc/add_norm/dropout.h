// The mask is a hash of the seed and the position, so the backward pass needs no copy of it.
#pragma once

#include "common/rows.h"

namespace fastweight {

struct Dropout {
  static constexpr std::uint32_t kStep = 0x9e3779b1u;
  std::uint32_t seed, threshold;
  float scale;

  Dropout(double probability, Index key)
      : seed(key), threshold(probability * 4294967296.0), scale(1 / (1 - probability)) {}

  // The seed whose mask begins at `position` of the mask of `key`.
  static Index seed_from(Index key, Index position) {
    return std::uint32_t(key) + std::uint32_t(position) * kStep;
  }

  INLINE Vec operator()(Vec x, Index position) const {
    if (threshold == 0) return x;
    Bits hash = (lane_numbers() + std::uint32_t(position)) * kStep + seed;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    return hash >= threshold ? x * scale : Vec{};
  }
};

}  // namespace fastweight
