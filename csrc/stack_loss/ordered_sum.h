// A sum of arrays that threads finish in any order. It is formed in the order of their turns, so
// its bits do not depend on the threads, and no thread ever waits for its turn.
#pragma once

#include <map>
#include <mutex>

#include "common/rows.h"

namespace fastweight {

class OrderedSum {
 public:
  // Unless it `adds`, what `total` holds now is lost.
  OrderedSum(float* total, Index size, bool adds) : total_(total), size_(size), adds_(adds) {}

  // Calls write(to, adds), which must store the term at `to`, or add it to what is there.
  template <class Write>
  void add(Index turn, const Write& write) {
    std::unique_lock lock(mutex_);
    const bool is_due = turn == next_;
    lock.unlock();
    if (is_due) {
      write(total_, adds_ || turn > 0);
      lock.lock(), ++next_;
    } else {
      Floats term(size_, recycler_);
      write(term, false);
      lock.lock(), early_.emplace(turn, std::move(term));
    }
    // Whoever takes out the next term owns the total, until it moves the turn on.
    for (; const auto due = early_.extract(next_); lock.lock(), ++next_) {
      lock.unlock();
      add_to(total_, due.mapped(), size_);
    }
  }

  // The term is the sum of `count` rows, of which the first is overwritten.
  void add_rows(Index turn, float* rows, Index count) {
    for (Index row = 1; row < count; ++row) add_to(rows, rows + row * size_, size_);
    add(turn, [&](float* to, bool adds) {
      adds ? add_to(to, rows, size_) : void(std::copy_n(rows, size_, to));
    });
  }

 private:
  float* const total_;
  const Index size_;
  const bool adds_;
  Recycler* const recycler_ = Recycler::current;  // Or each thread would keep its own worst case.
  std::mutex mutex_;
  Index next_ = 0;
  std::map<Index, Floats> early_;
};

}  // namespace fastweight
