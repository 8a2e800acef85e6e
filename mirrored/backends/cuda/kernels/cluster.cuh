// Messages among the CLUSTER blocks of a thread-block cluster, which the card always runs at the same time. That takes
// compute capability 9.0, unless a block is alone.

#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)

INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive;" : : : "memory");
  asm volatile("barrier.cluster.wait;" : : : "memory");
}

// The same place in the shared memory of one of the cluster's blocks.
INLINE uint32 in_block(int block, const void* own) {
  uint32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
  return address;
}

// These count their bytes at the barrier as they land. Unlike a fence, that does not wait for global memory.
INLINE void store_async(uint32 to, const Pack<uint32, 1>& words, uint32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               : : "r"(to), "r"(words.items[0]), "r"(barrier) : "memory");
}

INLINE void store_async(uint32 to, const Pack<uint32, 2>& words, uint32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
               : : "r"(to), "r"(words.items[0]), "r"(words.items[1]), "r"(barrier) : "memory");
}

INLINE void store_async(uint32 to, const Pack<uint32, 4>& words, uint32 barrier) {
  const uint32(&w)[4] = words.items;
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
               : : "r"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(barrier) : "memory");
}

INLINE void expect_bytes(uint32 barrier, int count) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier), "r"(count) : "memory");
}

INLINE bool has_passed(uint32 barrier, int parity) {
  uint32 passed;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
               : "=r"(passed) : "r"(barrier), "r"(parity) : "memory");
  return passed;
}

// A receive buffer in shared memory. Each round brings a block BYTES, at places within SIZE. Two rounds have room, so a
// block may send
// round r + 2 only once it has heard that all the receiver's threads are done with round r.
template <int SIZE, int BYTES> struct Inbox {
  alignas(16) char rounds[2][SIZE];
  uint64 barriers[2];

  INLINE void open() {
    if (threadIdx.x < 2) {
      const uint32 barrier = shared_address(barriers + threadIdx.x);
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" : : "r"(barrier) : "memory");
      expect_bytes(barrier, BYTES);
      asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
    }
    sync_cluster();
  }

  template <int N> INLINE void send(int round, int block, int place, const Pack<uint32, N>& words) {
    store_async(in_block(block, rounds[round & 1] + place), words, in_block(block, barriers + (round & 1)));
  }

  INLINE const char* receive(int round) {
    const uint32 barrier = shared_address(barriers + (round & 1));
    while (!has_passed(barrier, round >> 1 & 1)) {}
    if (!threadIdx.x) expect_bytes(barrier, BYTES);
    return rounds[round & 1];
  }

  // No block may end while a message from it or to it is on its way.
  INLINE void close() { sync_cluster(); }
};
#else
#define IN_CLUSTERS

template <int SIZE, int BYTES> struct Inbox {
  alignas(16) char rounds[2][SIZE];

  INLINE void open() {}
  INLINE void close() {}

  template <int N> INLINE void send(int round, int, int place, const Pack<uint32, N>& words) {
    put((uint32*)(rounds[round & 1] + place), words);
  }

  INLINE const char* receive(int round) {
    __syncthreads();
    return rounds[round & 1];
  }
};
#endif
