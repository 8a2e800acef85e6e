// A warp's share of a matrix that stays on the chip, and its products with 8 vectors at a time.
//
// The share is TILES tiles of 16 rows, each STEPS times 32 bytes wide. A thread keeps its first HELD fragments in
// registers, and the others at the start of shared memory. The order of rows and of columns within a product is free,
// so a lane takes rows 2g and 2g + 1, and bytes 8t to 8t + 7, which it can read in one go.

typedef Pack<uint32, 4> Fragment;
constexpr int DEPTH = 32 / sizeof(T);  // the columns in a step
constexpr bool SPLITS = sizeof(T) == 4 && !TF32;  // each float into two TF32s, which keep 21 bits between them

// The bytes from one vector to the next. An odd multiple of 32 spreads them over the banks.
__device__ constexpr int pitch_of(int length) { return (length / DEPTH | 1) * 32; }

INLINE uint32 operand_bits(float16 x) { return x.bits; }
INLINE uint32 operand_bits(bfloat16 x) { return x.bits; }
#if __CUDA_ARCH__ >= 800
INLINE uint32 operand_bits(float x) { return TF32 ? as_tf32(x) : __float_as_uint(x); }
#endif

// Two neighbours in a vector.
template <class X> INLINE Pack<uint32, sizeof(X) / 2> as_operand(float first, float second) {
  if constexpr (sizeof(X) == 2) return {packed<X>(first, second)};
  else return {operand_bits((X)first), operand_bits((X)second)};
}

// The low part of a float, which TF32 drops.
INLINE uint32 lower_part(uint32 word) {
  asm volatile("" : "+r"(word));  // or the compiler would keep these too in registers, through all the products
  return __float_as_uint(__uint_as_float(word) - __uint_as_float(word & ~0x1fffu));
}

template <int TILES, int STEPS> struct Resident {
  static_assert(TILES * STEPS == FRAGMENTS);
  Fragment held[HELD];

  static INLINE Fragment& in_shared(int number) {
    return ((Fragment*)dynamic_shared())[(number - HELD) * BLOCK + threadIdx.x];
  }

  // `element(tile, row, column)` gives the share.
  template <class Element> INLINE Resident(Element element) {
    UNROLL for (int number = 0; number < HELD; ++number) held[number] = fragment(element, number);
    for (int number = HELD; number < FRAGMENTS; ++number) in_shared(number) = fragment(element, number);
  }

  template <class Element> static INLINE Fragment fragment(Element element, int number) {
    constexpr int IN_WORD = 4 / sizeof(T);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    Fragment words = {};
    UNROLL for (int i = 0; i < 4; ++i) {
      const int column = number / TILES * DEPTH + (2 * t + i / 2) * IN_WORD;
      UNROLL for (int v = 0; v < IN_WORD; ++v)
        words.items[i] |= operand_bits(element(number % TILES, 2 * g + i % 2, column + v)) << 16 * v;
    }
    return words;
  }

  // For each tile, a lane gets the bits of its two rows' floats for vector 2t, and then for vector 2t + 1.
  INLINE void multiply(Fragment (&results)[TILES], const char* vectors, int pitch) const {
    const uint32* own = (const uint32*)(vectors + threadIdx.x % 32 / 4 * pitch) + threadIdx.x % 4 * 2;
    constexpr bool ALTERNATES = TILES < 3;  // between two totals, so that fewer products wait for each other
    float totals[TILES][2][4] = {};
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const Pack<uint32, 2> b = fetch<2>(own + 8 * step);
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        const int number = step * TILES + tile;
        const Fragment a = number < HELD ? held[number < HELD ? number : 0] : in_shared(number);
        mma<T>(totals[tile][ALTERNATES && !SPLITS && step % 2], a.items, b.items[0], b.items[1]);
        if (SPLITS) add_lower_parts(totals[tile][1], a, b);
      }
    }
    UNROLL for (int tile = 0; tile < TILES; ++tile)
      UNROLL for (int i = 0; i < 4; ++i) {
        const float first = totals[tile][0][i], total = ALTERNATES || SPLITS ? first + totals[tile][1][i] : first;
        results[tile].items[i % 2 * 2 + i / 2] = __float_as_uint(total);
      }
  }

  static INLINE void add_lower_parts(float (&total)[4], const Fragment& a, const Pack<uint32, 2>& b) {
    uint32 lower[4];
    UNROLL for (int i = 0; i < 4; ++i) lower[i] = lower_part(a.items[i]);
    mma<T>(total, lower, b.items[0], b.items[1]);
    mma<T>(total, a.items, lower_part(b.items[0]), lower_part(b.items[1]));
  }
};
