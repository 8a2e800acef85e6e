// Hopper's products of 16-bit floats of type T. Four warps make one together, and go on while it runs.
//
// Each warp has 16 of the 64 rows, in the fragments of mma.cuh. An operand in shared memory has rows of 128 bytes,
// swizzled as in tiles.cuh, and is given by a descriptor.

#define PTX_NAME_float16 "f16"
#define PTX_NAME_bfloat16 "bf16"
#define PTX_NAME_OF(type) PTX_NAME_##type
#define PTX_NAME(type) PTX_NAME_OF(type)
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." PTX_NAME(T) "." PTX_NAME(T)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_4(c, i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS_16(c, i) SUMS_4(c, i), SUMS_4(c, i + 4), SUMS_4(c, i + 8), SUMS_4(c, i + 12)

// c = a b', or with ADDS c += a b', for a depth of 16 and N columns.
template <int N, int ADDS> INLINE void wgmma(float* c, uint64 a, uint64 b) {
  if constexpr (N == 32)
    asm volatile(WGMMA(32) " {" FIRST_16 "}, %16, %17, %18, 1, 1, 0, 0;" : SUMS_16(c, 0) : "l"(a), "l"(b), "n"(ADDS));
  else
    asm volatile(WGMMA(64) " {" FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : SUMS_16(c, 0), SUMS_16(c, 16) : "l"(a), "l"(b), "n"(ADDS));
}

// c += a b, with `a` in registers. They must be computed anew for each product: the compiler of CUDA 13.0 overwrites an
// operand that a loop leaves unchanged.
template <int N> INLINE void wgmma(float* c, const uint32 (&a)[4], uint64 b) {
  if constexpr (N == 32)
    asm volatile(WGMMA(32) " {" FIRST_16 "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 1;"
                 : SUMS_16(c, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  else
    asm volatile(WGMMA(64) " {" FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : SUMS_16(c, 0), SUMS_16(c, 16)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// A group of products goes between these two.
INLINE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
INLINE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }

// Waits for all groups but the latest `PENDING`.
template <int PENDING> INLINE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// Lets products see what this thread has written to shared memory.
INLINE void publish_to_wgmmas() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

// The compiler does not know that a product runs on. This keeps a register's uses on their side of the calls above.
INLINE void pin(float& x) { asm volatile("" : "+f"(x) : : "memory"); }
INLINE void pin(uint32& x) { asm volatile("" : "+r"(x) : : "memory"); }
