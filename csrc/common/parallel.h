// Runs independent tasks on several threads. No task's result may depend on which thread ran it:
// that is what makes every kernel give the same bits at any thread count.
#pragma once

#include <algorithm>
#include <vector>

#if !defined(_OPENMP)
#include <thread>
#endif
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

template <class Task>
void parallel_for(Index count, Index threads, const Task& task) {
  const Index parts = std::max<Index>(1, std::min(count, threads));
  const auto run_part = [&](Index part) {
    [[maybe_unused]] FlushSubnormals flush;
    for (Index i = count * part / parts; i < count * (part + 1) / parts; ++i) task(i);
  };
  if (parts == 1) return run_part(0);
#if defined(_OPENMP)
  // On Linux this is torch's own pool, since both load the runtime by the same name.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (Index part = 0; part < parts; ++part) run_part(part);
#else
  std::vector<std::thread> workers;
  for (Index part = 1; part < parts; ++part) workers.emplace_back(run_part, part);
  run_part(0);
  for (auto& worker : workers) worker.join();
#endif
}

}  // namespace fastweight
