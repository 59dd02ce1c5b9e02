// A d×d matrix that is updated and multiplied from both sides in one pass over its memory.
#pragma once

#include <algorithm>
#include <vector>

#include "common/simd.h"

namespace fastweight::axiom {

constexpr float kStateLimit = 10.0f;

// Rows are padded with zeros to the same width for every instruction set.
constexpr Index padded(Index d) { return (d + 15) / 16 * 16; }

// Zeroed rows of padded width, aligned for vector loads.
class Rows {
 public:
  Rows(Index count, Index width) : width_(width), data_(count * width / kLanes) {}
  float* operator[](Index row) { return reinterpret_cast<float*>(data_.data()) + row * width_; }

 private:
  Index width_;
  std::vector<Vec> data_;
};

// The term column · rowᵀ of an update.
struct Outer {
  const float* column;
  const float* row;
};

// A vector to multiply by, and where the product goes.
struct Product {
  const float* by;
  float* into;
};

class Matrix {
 public:
  explicit Matrix(Index d) : d_(d), width_(padded(d)), data_(width_ * width_ / kLanes) {}

  void clear() { std::fill(data_.begin(), data_.end(), Vec{}); }

  void set_identity() {
    clear();
    for (Index i = 0; i < d_; ++i) at(i, i)[i % kLanes] = 1;
  }

  void read(const float* from) {
    for (Index i = 0; i < d_; ++i)
      for (Index j = 0; j < d_; j += kLanes) at(i, j) = load_some(from + i * d_ + j, d_ - j);
  }

  void write(float* to) {
    for (Index i = 0; i < d_; ++i)
      for (Index j = 0; j < d_; j += kLanes) store_some(to + i * d_ + j, at(i, j), d_ - j);
  }

  // M ← keep·M + the first `Rank` terms, then left.into = Mᵀ left.by and right.into = M right.by.
  // With `Watch`, returns whether an entry is beyond the limit.
  template <int Rank, bool Watch = false>
  __attribute__((noinline)) bool pass(Product left, Product right, float keep = 1,
                                      Outer first = {}, Outer second = {}) {
    const Index width = width_;
    std::fill_n(left.into, width, 0.0f);
    Vec* tile = data_.data();
    Bits peak = {};
    for (Index i = 0; i < width; i += kLanes) {
      Vec across[kLanes] = {};
      for (Index j = 0; j < width; j += kLanes, tile += kLanes) {
        const Vec by = load(right.by + j);
        const Vec row = Rank > 0 ? load(first.row + j) : Vec{};
        const Vec second_row = Rank > 1 ? load(second.row + j) : Vec{};
        // Two sums halve the chain of additions that wait for each other.
        Vec down[2] = {load(left.into + j), Vec{}};
        Bits largest = {};
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; ++r) {
          Vec m = tile[r];
          if constexpr (Rank > 0) m = keep * m + first.column[i + r] * row;
          if constexpr (Rank > 1) m += second.column[i + r] * second_row;
          if constexpr (Rank > 0) tile[r] = m;
          if constexpr (Watch) largest = larger(largest, (Bits)m & 0x7fffffff);
          across[r] += m * by;
          down[r % 2] += m * left.by[i + r];
        }
        store(left.into + j, down[0] + down[1]);
        peak = larger(peak, largest);
      }
      store(right.into + i, sum_each([&](int r) { return across[r]; }));
    }
    return Watch && sum((Vec)peak > kStateLimit ? splat(1) : Vec{}) > 0;
  }

  // Limits every entry. `marks`, if given, grows by two bits for each: was it above, was it below.
  void clamp(std::vector<Bits>* marks) {
    for (std::size_t group = 0; group < data_.size(); group += kPerMark) {
      Bits mark = {};
      for (int i = 0; i < kPerMark; ++i) {
        Vec& m = data_[group + i];
        mark |= (Bits)(m > kStateLimit) & (1u << 2 * i);
        mark |= (Bits)(m < -kStateLimit) & (2u << 2 * i);
        m = m > kStateLimit ? splat(kStateLimit) : m;
        m = m < -kStateLimit ? splat(-kStateLimit) : m;
      }
      if (marks) marks->push_back(mark);
    }
  }

  // The gradient of the latest clamp in `marks`, which it consumes: zeroes the marked entries.
  // Returns the sum of what they held times the limit that they hit.
  float drop_marked(std::vector<Bits>& marks) {
    if (marks.empty()) return 0;  // The caller claims a clamp that its other inputs do not cause.
    Vec dropped = {};
    for (std::size_t end = data_.size(); end > 0; end -= kPerMark, marks.pop_back()) {
      for (int i = 0; i < kPerMark; ++i) {
        Vec& m = data_[end - kPerMark + i];
        const Bits mark = (marks.back() >> 2 * i) & 3;
        dropped += (mark == 1 ? m : Vec{}) - (mark == 2 ? m : Vec{});
        m = mark == 0 ? m : Vec{};
      }
    }
    return kStateLimit * sum(dropped);
  }

 private:
  static constexpr int kPerMark = 16;

  // Magnitudes sort as their bits do, and the integer maximum is one quick instruction.
  static INLINE Bits larger(Bits a, Bits b) { return a > b ? a : b; }

  // Square tiles lie one after another, so a pass walks straight through memory.
  Vec& at(Index i, Index j) {
    return data_[(i / kLanes) * width_ + (j / kLanes) * kLanes + i % kLanes];
  }

  Index d_, width_;
  std::vector<Vec> data_;
};

}  // namespace fastweight::axiom
