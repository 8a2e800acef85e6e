// Enough of CUDA to run a kernel's own source on the CPU. Blocks, or clusters of them, run one after another, and their
// threads are coroutines. A warp runs as far ahead as the barriers let it, so a missing one gives a wrong result.

#include <math.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(fact) ((fact) ? void() : __builtin_trap())
#define __cluster_dims__(...)
#define __shared__ static

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int WARP = 32, MOST_BLOCKS = 8, MOST_THREADS = 3072, STACK_BYTES = 1 << 15;  // those of a cluster
enum State { READY, POLLING, AT_SHUFFLE, AT_BARRIER, DONE };
struct Thread { void* resume_at[5]; State state; };

static Thread threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static void* scheduler[5];
static int current, current_block, cluster_size = 1;  // threads and blocks are counted within their cluster
static bool has_ended[MOST_BLOCKS];
static long long events;  // anything that happens, other than polling
static bool backwards;  // the order of blocks, warps and lanes, on which no result may depend
static void (*body)();
alignas(1024) static char shared[MOST_BLOCKS][1 << 18];
static size_t shared_bytes;

inline void require(bool condition, const char* fault) {
  if (!condition) fprintf(stderr, "%s\n", fault), exit(1);
}

inline char* shared_memory() { return shared[current_block]; }

// A block finds NaNs in its dynamic shared memory, and may touch only what the launch asked for.
inline void clear_shared_memory() {
  ASAN_POISON_MEMORY_REGION(shared_memory(), sizeof shared[0]);
  ASAN_UNPOISON_MEMORY_REGION(shared_memory(), shared_bytes);
  memset(shared_memory(), 0xff, shared_bytes);
}

inline int in_order(int index, int count) { return backwards ? count - 1 - index : index; }

// These switch stacks with no system call, which makes them far quicker than swapcontext.
[[gnu::noinline, gnu::no_sanitize("address")]] static void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] static void wait(State state) {
  threads[current].state = state, events += state != POLLING;
  if (!__builtin_setjmp(threads[current].resume_at)) jump(scheduler);
}

[[gnu::noinline]] static void start(int index) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[index], 0, STACK_BYTES};
  makecontext(&context, [] { for (;;) body(), wait(DONE); }, 0);
  setcontext(&context);
}

[[gnu::noinline]] static void resume(int index) {
  current = index, threadIdx = {index % blockDim.x, index / blockDim.x % blockDim.y};
  if (__builtin_setjmp(scheduler)) return;
  if (threads[index].resume_at[0]) jump(threads[index].resume_at);
  start(index);
}

inline int count_of(State state, int first, int threads_from_there) {
  int count = 0;
  for (int index = first; index < first + threads_from_there; ++index) count += threads[index].state == state;
  return count;
}

inline void release(State state, int first, int count) {
  for (int index = first; index < first + count; ++index)
    if (threads[index].state == state) threads[index].state = READY;
}

// Until its lanes are done, at a barrier, or polling.
inline void run_warp(int first, int lanes) {
  for (;; release(AT_SHUFFLE, first, lanes)) {
    for (int i = 0; i < lanes; ++i) {
      const int index = first + in_order(i, lanes);
      if (threads[index].state == READY || threads[index].state == POLLING) resume(index);
    }
    const int shuffling = count_of(AT_SHUFFLE, first, lanes);
    if (!shuffling || count_of(POLLING, first, lanes)) return;
    require(shuffling == WARP, "only part of a warp reached a shuffle");
  }
}

// Until it has ended, or waits for another block.
inline void run_block(int first, int size) {
  const int warps = (size + WARP - 1) / WARP;
  for (;; release(AT_BARRIER, first, size)) {
    for (int warp = 0; warp < warps; ++warp) {
      const int start = in_order(warp, warps) * WARP;
      run_warp(first + start, size - start < WARP ? size - start : WARP);
    }
    has_ended[current_block] = count_of(DONE, first, size) == size;
    if (has_ended[current_block] || count_of(POLLING, first, size)) return;
  }
}

inline void run_cluster(int first_block, int size) {
  for (current_block = 0; current_block < cluster_size; ++current_block) {
    has_ended[current_block] = false;
    if (shared_bytes) clear_shared_memory();
  }
  for (int index = 0; index < cluster_size * size; ++index) threads[index].state = READY;
  while (count_of(DONE, 0, cluster_size * size) < cluster_size * size) {
    const long long before = events;
    for (int i = 0; i < cluster_size; ++i) {
      current_block = in_order(i, cluster_size);
      blockIdx = {(first_block + current_block) % gridDim.x, (first_block + current_block) / gridDim.x};
      run_block(current_block * size, size);
    }
    require(events > before, "the threads wait for each other forever");
  }
}

inline void run_grid() {
  const int size = blockDim.x * blockDim.y, clusters = gridDim.x * gridDim.y / cluster_size;
  require(0 < size && size <= 1024 && clusters > 0 && gridDim.y < 65536, "CUDA would refuse this grid");
  require(gridDim.x % cluster_size == 0 && cluster_size <= MOST_BLOCKS, "CUDA would refuse these clusters");
  require(cluster_size * size <= MOST_THREADS, "a cluster has too many threads to emulate");
  for (int i = 0; i < clusters; ++i) run_cluster(in_order(i, clusters) * cluster_size, size);
}

template <class To, class From> To bits_as(From x) { return __builtin_bit_cast(To, x); }

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::AT_BARRIER); }

inline bool __syncthreads_or(bool vote) {
  static bool votes[emulator::MOST_THREADS];
  votes[emulator::current] = vote;
  __syncthreads();
  const int first = emulator::current - (threadIdx.y * blockDim.x + threadIdx.x);
  const bool any = memchr(votes + first, true, blockDim.x * blockDim.y);
  __syncthreads();
  return any;
}

inline void __threadfence() {}

template <class T> T __shfl_xor_sync(unsigned, T value, int gap) {
  static T offered[emulator::MOST_THREADS];
  offered[emulator::current] = value;
  emulator::wait(emulator::AT_SHUFFLE);
  value = offered[emulator::current ^ gap];
  emulator::wait(emulator::AT_SHUFFLE);
  return value;
}

template <class A, class B> auto min(A a, B b) { return (a < b ? a : b) + 0; }
template <class A, class B> auto max(A a, B b) { return (a < b ? b : a) + 0; }
template <class T> T exchange(T* at, T value) { const T old = *at; *at = value; return old; }
template <class T> T atomicAdd(T* at, T value) { return exchange(at, *at + value); }
template <class T> T atomicMax(T* at, T value) { return exchange(at, max(*at, value)); }
template <class T> T atomicExch(T* at, T value) { return exchange(at, value); }
inline unsigned atomicInc(unsigned* at, unsigned last) { return exchange(at, *at >= last ? 0 : *at + 1); }

template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (__uint128_t)a * b >> 64; }
inline long long __double2ll_rn(double x) { return llrint(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits_as<float>(x); }
inline float __int_as_float(int x) { return emulator::bits_as<float>(x); }
inline unsigned __float_as_uint(float x) { return emulator::bits_as<unsigned>(x); }
inline double __longlong_as_double(long long x) { return emulator::bits_as<double>(x); }
inline long long __double_as_longlong(double x) { return emulator::bits_as<long long>(x); }

// These take the place of the lines of PTX with the same names.
inline void cvt_f32_f16(float& y, unsigned short x) { y = emulator::bits_as<_Float16>(x); }
inline void cvt_rn_f16_f32(unsigned short& y, float x) { y = emulator::bits_as<unsigned short>((_Float16)x); }
inline void ex2_approx_ftz_f32(float& y, float x) { y = exp2f(x); }
inline void rcp_approx_ftz_f32(float& y, float x) { y = 1 / x; }
inline void max_NaN_f32(float& y, float a, float b) { y = a > b || a != a ? a : b; }
inline void prefetch_global_L2(const void*) {}
