// What Python asks of a library, and gives it, before it runs any kernel.
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "common/parallel.h"

namespace fastweight {

// 0: generic, 1: AVX2, 2: AVX-512. Asked of the generic library, which runs on any processor.
// `__builtin_cpu_supports` would need a runtime library that Clang does not link on Windows.
EXPORT int best_instruction_set() {
#if defined(__x86_64__)
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d, saved;
  __cpuid_count(1, 0, a, b, c, d);
  if (!has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
  asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // The registers that the system keeps.
  __cpuid_count(7, 0, a, b, c, d);
  if (!has(saved, 0x06) || !has(b, bit_AVX2)) return 0;
  const unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  return has(saved, 0xe0) && has(b, avx512) ? 2 : 1;
#else
  return 0;
#endif
}

#if defined(__AVX512F__)
bool has_bfloat16_instruction() {
  static const bool has = [] {  // A virtual machine takes microseconds to answer.
    unsigned a, b, c, d;
    __cpuid_count(7, 1, a, b, c, d);
    return a >> 5 & 1;
  }();
  return has;
}
#endif

EXPORT void use_thread_pool(ThreadPool pool) { thread_pool = pool; }

}  // namespace fastweight
