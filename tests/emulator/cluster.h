// The PTX of thread-block clusters. A message lands at once, which is when it is likeliest to overwrite something.

namespace emulator {

constexpr int BLOCK_SHIFT = 24;  // an address in a cluster has its block's number above this bit, plus one

struct Barrier { int bytes; short arrivals; bool parity; };

inline char* in_cluster(unsigned address) {
  const int block = (address >> BLOCK_SHIFT) - 1;
  require(0 <= block && block < cluster_size, "an address is outside the cluster");
  require(!has_ended[block], "a message goes to a block that has ended");
  return shared[block] + address % (1 << BLOCK_SHIFT);
}

// Only barriers that wait for one arrival, and for the bytes that it expects.
inline void update(Barrier& barrier, int bytes, int arrivals) {
  barrier.bytes += bytes, barrier.arrivals += arrivals, ++events;
  require(barrier.arrivals == 0 || barrier.arrivals == 1, "a barrier is not set up, or has too many arrivals");
  if (barrier.arrivals && !barrier.bytes) barrier = {0, 0, !barrier.parity};
}

template <class... Words> void st_async(unsigned to, unsigned barrier, Words... words) {
  const unsigned message[] = {words...};
  require(to % sizeof message == 0, "misaligned address in st.async");
  require(to >> BLOCK_SHIFT == barrier >> BLOCK_SHIFT, "a message and its barrier are in different blocks");
  memcpy(in_cluster(to), message, sizeof message);
  update(*(Barrier*)in_cluster(barrier), -(int)sizeof message, 0);
}

inline Barrier& own_barrier(unsigned address) { return *(Barrier*)(shared_memory() + address); }

static long long arrivals, awaited[MOST_THREADS];  // at the barrier of whole clusters

}  // namespace emulator

inline void barrier_cluster_arrive() {
  const int size = emulator::cluster_size * blockDim.x * blockDim.y;
  emulator::awaited[emulator::current] = (emulator::arrivals++ / size + 1) * size, ++emulator::events;
}

inline void barrier_cluster_wait() {
  while (emulator::arrivals < emulator::awaited[emulator::current]) emulator::wait(emulator::POLLING);
}

inline void mapa_shared_cluster_u32(unsigned& address, unsigned own, int block) {
  address = own + (block + 1 << emulator::BLOCK_SHIFT);
}

inline void st_async_shared_cluster_mbarrier_complete_tx_bytes_b32(unsigned to, unsigned a, unsigned barrier) {
  emulator::st_async(to, barrier, a);
}

inline void st_async_shared_cluster_mbarrier_complete_tx_bytes_v2_b32(unsigned to, unsigned a, unsigned b, unsigned barrier) {
  emulator::st_async(to, barrier, a, b);
}

inline void st_async_shared_cluster_mbarrier_complete_tx_bytes_v4_b32(unsigned to, unsigned a, unsigned b, unsigned c, unsigned d, unsigned barrier) {
  emulator::st_async(to, barrier, a, b, c, d);
}

inline void mbarrier_init_shared_cta_b64(unsigned barrier) { emulator::own_barrier(barrier) = {}; }
inline void fence_mbarrier_init_release_cluster() {}

inline void mbarrier_arrive_expect_tx_shared_cta_b64(unsigned barrier, int bytes) {
  emulator::update(emulator::own_barrier(barrier), bytes, 1);
}

inline void mbarrier_try_wait_parity_shared_cta_b64(unsigned& passed, unsigned barrier, int parity) {
  passed = emulator::own_barrier(barrier).parity != parity;
  if (!passed) emulator::wait(emulator::POLLING);
}
