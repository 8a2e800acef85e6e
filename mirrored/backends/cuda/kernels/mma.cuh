// A warp's products on tensor cores, and the loads that feed them.
//
// A fragment is a lane's share of a matrix. With g = lane / 4 and t = lane % 4, a 16 x 8 result has rows g, g, g + 8,
// g + 8 and columns 2t, 2t + 1, 2t, 2t + 1 in its four floats. An operand is made of matrices of 8 rows of 16 bytes,
// and a lane has word t of row g of each. Those of `a` are: top left, bottom left, top right, bottom right. Those of
// `b` are the left and right halves of its transpose.

INLINE uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Two neighbours of a row, rounded, as a word of an operand.
template <class T> INLINE uint32 packed(float first, float second) {
  return narrow<T>(first).bits | (uint32)narrow<T>(second).bits << 16;
}

#if __CUDA_ARCH__ >= 750
// Loads four matrices (ldmatrix). Lane i gives the address of row i % 8 of matrix i / 8.
INLINE void load_matrices(uint32 (&to)[4], uint32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

INLINE void load_transposed_matrices(uint32 (&to)[4], uint32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}
#endif

// c += a b, where `a` has 16 rows of 32 bytes. Turing has this for float16 only. For float32 it reads the upper 19 bits.
template <class T> INLINE void mma(float (&c)[4], const uint32 (&a)[4], uint32 b0, uint32 b1);

#if __CUDA_ARCH__ >= 800
template <> INLINE void mma<float16>(float (&c)[4], const uint32 (&a)[4], uint32 b0, uint32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <> INLINE void mma<bfloat16>(float (&c)[4], const uint32 (&a)[4], uint32 b0, uint32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <> INLINE void mma<float32>(float (&c)[4], const uint32 (&a)[4], uint32 b0, uint32 b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <> INLINE uint32 packed<float16>(float first, float second) {
  uint32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

template <> INLINE uint32 packed<bfloat16>(float first, float second) {
  uint32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

// Rounded to the nearest TF32, as a word of an operand.
INLINE uint32 as_tf32(float x) {
  uint32 word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
  return word;
}

// Starts to copy 16 aligned bytes to shared memory. If they are not `present`, it writes zeros and reads nothing.
INLINE void copy_async(void* to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               : : "r"(shared_address(to)), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// Makes a group of the copies that this thread has started since the last one.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for all this thread's groups but the latest `PENDING`. Other threads see the bytes only after a barrier.
template <int PENDING = 0> INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}
#else
#if __CUDA_ARCH__ >= 750
template <> INLINE void mma<float16>(float (&c)[4], const uint32 (&a)[4], uint32 b0, uint32 b1) {
  UNROLL for (int half = 0; half < 2; ++half)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
}
#endif

INLINE void copy_async(void* to, const void* from, bool present) {
  put((uint32*)to, present ? fetch<4>((const uint32*)from) : Pack<uint32, 4>{});
}
INLINE void commit_copies() {}
template <int PENDING = 0> INLINE void wait_for_copies() {}
#endif
