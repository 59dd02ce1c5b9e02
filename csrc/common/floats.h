// Working memory.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "common/simd.h"

namespace fastweight {

struct alignas(64) CacheLine {
  float values[16];
};

// Keeps freed blocks for the next step. An allocator gives large ones back to the system, and each
// step would fault their pages in again.
class Recycler {
 public:
  static inline thread_local Recycler* current = nullptr;

  // While it lasts, the `Floats` that this thread makes come from the recycler, and return to it.
  struct Use {
    Recycler* const before = current;
    explicit Use(Recycler& recycler) { current = &recycler; }
    ~Use() { current = before; }
  };

 private:
  friend class Floats;
  using Blocks = std::multimap<Index, std::unique_ptr<CacheLine[]>>;
  std::mutex mutex_;
  Blocks unused_;
};

// Memory that begins a cache line, and is not initialised.
class Floats {
 public:
  explicit Floats(Index size, Recycler* recycler = Recycler::current) : recycler_(recycler) {
    if (recycler_) {
      const std::lock_guard lock(recycler_->mutex_);
      block_ = recycler_->unused_.extract(size);
    }
    if (!block_) {
      Recycler::Blocks one;
      block_ = one.extract(one.emplace(size, new CacheLine[parts_of(size, 16)]));
    }
    values_ = reinterpret_cast<float*>(block_.mapped().get());
  }
  Floats(Floats&&) = default;

  ~Floats() {
    if (!recycler_ || !block_) return;
    const std::lock_guard lock(recycler_->mutex_);
    recycler_->unused_.insert(std::move(block_));
  }

  operator float*() const { return values_; }

 private:
  Recycler* recycler_;
  Recycler::Blocks::node_type block_;  // With its node, so that returning it allocates nothing.
  float* values_;
};

}  // namespace fastweight
