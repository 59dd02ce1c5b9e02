// Runs independent tasks on several threads. No task's result may depend on which thread ran it:
// that is what makes every kernel give the same bits at any thread count.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#if !defined(_OPENMP)
#include <dlfcn.h>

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

#if !defined(_OPENMP)
// The GNU OpenMP runtime that torch has loaded, if it has. Starting threads anew is far slower.
class TorchThreadPool {
 public:
  TorchThreadPool() {
    if (void* runtime = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
      parallel_ = reinterpret_cast<Parallel>(dlsym(runtime, "GOMP_parallel"));
      thread_number_ = reinterpret_cast<Query>(dlsym(runtime, "omp_get_thread_num"));
      team_size_ = reinterpret_cast<Query>(dlsym(runtime, "omp_get_num_threads"));
    }
  }

  explicit operator bool() const { return parallel_ && thread_number_ && team_size_; }

  template <class Part>
  void run(Index parts, Index threads, const Part& run_part) const {
    auto share = [&] {
      for (Index part = thread_number_(); part < parts; part += team_size_()) run_part(part);
    };
    const auto call = [](void* closure) { (*static_cast<decltype(share)*>(closure))(); };
    parallel_(call, &share, static_cast<unsigned>(threads), 0);
  }

 private:
  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  using Query = int (*)();
  Parallel parallel_ = nullptr;
  Query thread_number_ = nullptr, team_size_ = nullptr;
};

inline const TorchThreadPool torch_thread_pool;
#endif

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
  if (torch_thread_pool) return torch_thread_pool.run(parts, threads, run_part);
  std::vector<std::thread> workers;
  for (Index part = 1; part < parts; ++part) workers.emplace_back(run_part, part);
  run_part(0);
  for (auto& worker : workers) worker.join();
#endif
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
