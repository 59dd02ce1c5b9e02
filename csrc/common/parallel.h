// Runs independent tasks on several threads. No task's result may depend on which thread ran it:
// that is what makes every kernel give the same bits at any thread count.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>
#include <vector>

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

#include "common/simd.h"

namespace fastweight {

// A state that decays passes through the subnormal numbers, which x86 handles a hundred times slower.
class FlushSubnormals {
#if defined(__SSE__)
 public:
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#endif
};

// `torch_parallel_for` of torch's stable C interface. Its threads stay alive on every system, and a
// second pool would fight them for the cores. It is null until Python has lent it.
using ThreadPool = std::int32_t (*)(Index begin, Index end, Index grain,
                                    void (*run)(Index begin, Index end, void* context),
                                    void* context);
inline ThreadPool thread_pool = nullptr;

template <class Task>
void parallel_for(Index count, Index threads, const Task& task) {
  const Index parts = std::max<Index>(1, std::min(count, threads));
  auto run_parts = [&](Index begin, Index end) {
    [[maybe_unused]] FlushSubnormals flush;
    for (Index i = count * begin / parts; i < count * end / parts; ++i) task(i);
  };
  // Through a pointer even on one thread, so that both ways run the same instructions.
  void (*volatile run)(Index, Index, void*) = [](Index begin, Index end, void* context) {
    (*static_cast<decltype(run_parts)*>(context))(begin, end);
  };
  if (parts == 1 || !thread_pool) return run(0, parts, &run_parts);
  // Torch catches what a task throws, which can only be for lack of memory.
  if (thread_pool(0, parts, 1, run, &run_parts) != 0) throw std::bad_alloc();
}

// For a few long tasks: each thread takes the next one when it is free.
template <class Task>
void parallel_queue(Index count, Index threads, const Task& task) {
  std::atomic<Index> taken{0};
  parallel_for(std::min(count, threads), threads, [&](Index) {
    for (Index i; (i = taken++) < count;) task(i);
  });
}

}  // namespace fastweight
