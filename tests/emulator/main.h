// Runs the launches that standard input lists, on a file that is mapped where the launches expect the device's memory.
// Only the listed buffers may be touched: AddressSanitizer stops at any other byte.

#include <fcntl.h>
#include <sys/mman.h>

namespace emulator {

static char arguments[4096], *scratch;

inline long long next() {
  long long number;
  require(fread(&number, sizeof number, 1, stdin) == 1, "the list of launches ends early");
  return number;
}

template <class Args> Args arguments_of(void (*)(Args, char*));

template <auto kernel> void launch(size_t argument_bytes) {
  typedef decltype(arguments_of(kernel)) Args;
  require(argument_bytes == sizeof(Args), "the launcher's fields do not fill the kernel's arguments");
  body = [] {
    Args a;
    memcpy((void*)&a, arguments, sizeof a);
    kernel(a, scratch);
  };
  run_grid();
}

inline void run(const char* file, void (*const launchers[])(size_t)) {
  char* const base = (char*)next();
  const size_t size = next();
  const int flags = MAP_SHARED | MAP_FIXED_NOREPLACE;
  require(mmap(base, size, PROT_READ | PROT_WRITE, flags, open(file, O_RDWR), 0) == base, "cannot map the memory");
  ASAN_POISON_MEMORY_REGION(base, size);
  for (int buffers = next(); buffers--;) {
    char* const start = (char*)next();
    ASAN_UNPOISON_MEMORY_REGION(start, next());
  }
#ifdef CLUSTER
  cluster_size = CLUSTER;
#endif
  scratch = (char*)next(), backwards = next();
  for (int launches = next(); launches--;) {
    const auto launcher = launchers[next()];
    gridDim = {(unsigned)next(), (unsigned)next()}, blockDim = {(unsigned)next(), (unsigned)next()};
    shared_bytes = next();
    memset(scratch + COUNTER_BYTES, 0, next());
    const size_t bytes = next();
    require(bytes <= sizeof arguments && fread(arguments, 1, bytes, stdin) == bytes, "too many arguments");
    launcher(bytes);
  }
}

}  // namespace emulator
