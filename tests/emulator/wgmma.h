// Takes the place of kernels/wgmma.cuh. A product reads shared memory and changes its sums only when it is waited for.

#pragma GCC push_options
#pragma GCC optimize("O2")

namespace emulator {

struct Product { float *c, a[2][16]; uint64 b; int columns, adds, flip; unsigned group; };
static struct { Product pending[64]; unsigned started, finished, groups; } products[MOST_THREADS];

// The word with this byte of an operand's row. In the 128-byte swizzle, bits 7 to 9 of an address flip bits 4 to 6.
UNCHECKED inline void read_pair(uint64 descriptor, int row, int byte, float* to) {
  const unsigned address = 16 * ((descriptor & 0x3fff) + row / 8 * (descriptor >> 32 & 0x3fff)) + row % 8 * 128 + byte;
  if (descriptor >> 62 != 1 || address >= shared_bytes) require(false, "a descriptor is out of bounds");
  unpack(__is_same(T, float16) ? F16 : BF16, *(const unsigned*)(shared_memory() + (address ^ (address >> 3 & 0x70))),
         to);
}

UNCHECKED inline void compute(const Product& p) {
  for (int column = current % 4 * 2; column < p.columns; column += 8) {
    float b[2][16], pair[2];
    for (int k = 0; k < 16; ++k)
      if (p.flip) read_pair(p.b, k, 2 * column, pair), b[0][k] = pair[0], b[1][k] = pair[1];
      else read_pair(p.b, column + k / 8, k % 8 * 4, &b[k / 8][k % 8 * 2]);
    for (int i = 0; i < 4; ++i) {
      float& sum = p.c[column / 8 * 4 + i];
      if (!p.adds) sum = 0;
      for (int k = 0; k < 16; ++k) sum += p.a[i / 2][k] * b[i % 2][k];
    }
  }
}

inline Product& start_product(float* c, uint64 b, int columns, int adds, int flip) {
  auto& own = products[current];
  require(own.started - own.finished < 64, "too many products are pending");
  return own.pending[own.started++ % 64] = {c, {}, b, columns, adds, flip, own.groups};
}

}  // namespace emulator

template <int N, int ADDS> void wgmma(float* c, uint64 a, uint64 b) {
  auto& rows = emulator::start_product(c, b, N, ADDS, false).a;
  const int top = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  for (int i = 0; i < 16; ++i) emulator::read_pair(a, top + i / 8 * 8, i % 8 * 4, &rows[i / 8][i % 8 * 2]);
}

template <int N> void wgmma(float* c, const uint32 (&a)[4], uint64 b) {
  auto& rows = emulator::start_product(c, b, N, true, true).a;
  const auto& all = emulator::shared_by_warp(__is_same(T, float16) ? emulator::F16 : emulator::BF16, a, {0, 0}).a;
  for (int half = 0; half < 2; ++half) memcpy(rows[half], all[threadIdx.x % 32 / 4 + 8 * half], sizeof rows[half]);
}

template <int PENDING> void wait_for_wgmmas() {
  auto& own = emulator::products[emulator::current];
  for (; own.finished < own.started && own.pending[own.finished % 64].group + PENDING < own.groups; ++own.finished)
    emulator::compute(own.pending[own.finished % 64]);
}

inline void begin_wgmmas() {}
inline void commit_wgmmas() { ++emulator::products[emulator::current].groups; }
inline void publish_to_wgmmas() {}
inline void pin(float&) {}
inline void pin(uint32&) {}

#pragma GCC pop_options
