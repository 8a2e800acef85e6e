// The PTX of tensor cores and of asynchronous copies. Each function takes the place of the instruction with its name.

#pragma GCC push_options
#pragma GCC optimize("O2")

inline size_t __cvta_generic_to_shared(const void* pointer) { return (const char*)pointer - emulator::shared_memory(); }

namespace emulator {

#define UNCHECKED [[gnu::no_sanitize("address", "alignment", "bounds")]]

enum Format { F16, BF16, TF32 };

// The numbers in a word of an operand. TF32 leaves the second zero.
UNCHECKED inline void unpack(Format format, unsigned word, float* to) {
  to[0] = format == F16 ? (float)bits_as<_Float16>((unsigned short)word)
                        : bits_as<float>(format == BF16 ? word << 16 : word & ~0x1fffu);
  to[1] = format == F16 ? (float)bits_as<_Float16>((unsigned short)(word >> 16))
                        : bits_as<float>(format == BF16 ? word & ~0xffffu : 0);
}

// A warp's two operands, the second transposed. Successive products take turns between two of these, so that no lane
// overwrites what another has yet to read.
struct Operands { float a[16][16], b[8][16]; };

UNCHECKED inline Operands& shared_by_warp(Format format, const unsigned (&a)[4], const unsigned (&b)[2]) {
  static Operands operands[MOST_THREADS / WARP][2];
  static bool turn[MOST_THREADS];
  Operands& own = operands[current / WARP][turn[current] ^= 1];
  const int g = current % WARP / 4, t = current % 4;
  for (int i = 0; i < 4; ++i) unpack(format, a[i], &own.a[g + i % 2 * 8][2 * t + i / 2 * 8]);
  for (int i = 0; i < 2; ++i) unpack(format, b[i], &own.b[g][2 * t + i * 8]);
  wait(AT_SHUFFLE);
  return own;
}

template <Format format> UNCHECKED void mma(float& c0, float& c1, float& c2, float& c3, unsigned a0, unsigned a1,
                                            unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  const Operands& own = shared_by_warp(format, {a0, a1, a2, a3}, {b0, b1});
  const int g = current % WARP / 4, t = current % 4;
  float* const c[] = {&c0, &c1, &c2, &c3};
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) *c[i] += own.a[g + i / 2 * 8][k] * own.b[2 * t + i % 2][k];
}

template <bool transposed> void ldmatrix(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3, unsigned address) {
  static unsigned short rows[2][MOST_THREADS][8];
  static bool turn[MOST_THREADS];
  require(address % 16 == 0, "misaligned address in ldmatrix");
  const auto own = rows[turn[current] ^= 1];
  memcpy(own[current], shared_memory() + address, 16);
  wait(AT_SHUFFLE);
  const int g = current % WARP / 4, t = current % 4;
  unsigned* const d[] = {&d0, &d1, &d2, &d3};
  for (int i = 0; i < 4; ++i) {
    const auto m = own + current / WARP * WARP + 8 * i;
    *d[i] = transposed ? m[2 * t][g] | m[2 * t + 1][g] << 16 : m[g][2 * t] | m[g][2 * t + 1] << 16;
  }
}

// A copy spoils its target at once, and lands only when it is waited for.
struct Copy { char* to; char bytes[16]; unsigned group; };
static struct { Copy pending[256]; unsigned started, landed, groups; } copies[MOST_THREADS];

inline unsigned short bfloat16_bits(float x) {
  const unsigned bits = bits_as<unsigned>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator

constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = emulator::mma<emulator::F16>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = emulator::mma<emulator::BF16>;
constexpr auto mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32 = emulator::mma<emulator::TF32>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_shared_b16 = emulator::ldmatrix<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 = emulator::ldmatrix<true>;

inline void mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32(float& c0, float& c1, float& c2, float& c3, unsigned a0,
                                                             unsigned a1, unsigned b) {
  emulator::mma<emulator::F16>(c0, c1, c2, c3, a0, a1, 0, 0, b, 0);
}

inline void cp_async_cg_shared_global(unsigned to, const void* from, int count) {
  auto& own = emulator::copies[emulator::current];
  emulator::require((to | (size_t)from) % 16 == 0, "misaligned address in cp.async");
  emulator::require(own.started - own.landed < 256, "too many copies are pending");
  emulator::Copy& copy = own.pending[own.started++ % 256] = {emulator::shared_memory() + to, {}, own.groups};
  memcpy(copy.bytes, from, count);
  memset(copy.to, 0xff, 16);
}

inline void cp_async_commit_group() { ++emulator::copies[emulator::current].groups; }

inline void cp_async_wait_group(unsigned left) {
  auto& own = emulator::copies[emulator::current];
  for (; own.landed < own.started && own.pending[own.landed % 256].group + left < own.groups; ++own.landed)
    memcpy(own.pending[own.landed % 256].to, own.pending[own.landed % 256].bytes, 16);
}

inline void cvt_rn_bf16_f32(unsigned short& y, float x) { y = emulator::bfloat16_bits(x); }
inline void cvt_rna_tf32_f32(unsigned& y, float x) { y = (__float_as_uint(x) + (isfinite(x) ? 0x1000 : 0)) & ~0x1fffu; }

inline void cvt_rn_bf16x2_f32(unsigned& y, float high, float low) {
  y = emulator::bfloat16_bits(high) << 16 | emulator::bfloat16_bits(low);
}

inline void cvt_rn_f16x2_f32(unsigned& y, float high, float low) {
  y = emulator::bits_as<unsigned short>((_Float16)high) << 16 | emulator::bits_as<unsigned short>((_Float16)low);
}

#pragma GCC pop_options
