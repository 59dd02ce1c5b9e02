// Runs under qemu, and calls the Arm kernels for arm_kernels.py. Their pointers lead into the
// caller's memory, so each fault fetches that part of it, to the same address.
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <utility>

constexpr std::uint64_t kChunk = 1 << 16, kIntegers = 48, kDoubles = 8;

struct Call {
  char name[64];
  std::uint64_t gives_text, integers[kIntegers];
  double doubles[kDoubles];
};

char* fetched[1 << 16];
int fetched_count;

template <class Transfer, class Bytes>
void transfer_all(Transfer transfer, int file, Bytes* bytes, std::size_t size) {
  for (ssize_t done; size; bytes += done, size -= done)
    if ((done = transfer(file, bytes, size)) <= 0) _exit(0);  // The caller has left.
}
void receive(void* to, std::size_t size) { transfer_all(read, 0, (char*)to, size); }
void send(const void* from, std::size_t size) { transfer_all(write, 1, (const char*)from, size); }
void send(std::uint64_t number) { send(&number, sizeof number); }

void fetch(int, siginfo_t* fault, void*) {
  char* const chunk = (char*)((std::uint64_t)fault->si_addr & -kChunk);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
  if (mmap(chunk, kChunk, PROT_READ | PROT_WRITE, flags, -1, 0) != chunk) _exit(1);
  send((std::uint64_t)fault->si_addr);
  receive(fetched[fetched_count++] = chunk, kChunk);
}

// The C library's uses the instruction DC ZVA, which qemu 7 does not repeat after a fault.
extern "C" void* memset(void* to, int byte, std::size_t size) noexcept {
  for (std::size_t i = 0; i < size; ++i) ((volatile char*)to)[i] = byte;
  return to;
}

// Arm passes integers and doubles apart, and a function ignores those that it does not take.
template <std::size_t... i, std::size_t... j>
const char* run(void* kernel, const Call& call, std::index_sequence<i...>,
                std::index_sequence<j...>) {
  using Kernel = const char* (*)(decltype(+call.integers[i])..., decltype(+call.doubles[j])...);
  return ((Kernel)kernel)(call.integers[i]..., call.doubles[j]...);
}

int main(int, char** arguments) {
  void* const library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return 1;
  struct sigaction action = {};
  action.sa_sigaction = fetch, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  for (Call call;;) {
    receive(&call, sizeof call);
    const char* const text = run(dlsym(library, call.name), call,
                                 std::make_index_sequence<kIntegers>{},
                                 std::make_index_sequence<kDoubles>{});
    send(0);
    for (int i = 0; i < fetched_count; ++i) send(fetched[i], kChunk), munmap(fetched[i], kChunk);
    fetched_count = 0;
    const std::size_t size = call.gives_text ? std::strlen(text) : 0;
    send(size), send(text, size);
  }
}
