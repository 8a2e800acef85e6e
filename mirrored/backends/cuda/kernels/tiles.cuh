// Tiles in shared memory, of rows of WIDTH elements of type T, and their products.
//
// A block owns ROWS rows, 16 for each of its WARPS, and meets other rows STEP at a time. A product is started, and its
// result is there once it is finished. Only with USES_WGMMA does it run in between.

constexpr int BLOCK = 32 * WARPS, ROWS = 16 * WARPS;
constexpr int CHUNK = 16 / sizeof(T), DEPTH = 2 * CHUNK;  // the elements in 16 bytes, and in one product's sums
constexpr int CHUNKS = WIDTH / CHUNK, PANELS = (CHUNKS + 7) / 8;
constexpr int VECTOR = IS_ALIGNED ? CHUNK : 1;  // the elements that can be read from global memory at once

// Where item i of a thread's part of a result lies: which of its two rows, and the column.
INLINE int lane() { return threadIdx.x % 32; }
INLINE constexpr int half_of(int i) { return i / 2 % 2; }
INLINE int row_of(int half) { return threadIdx.x / 32 * 16 + half * 8 + lane() / 4; }
INLINE int column_of(int i) { return i / 4 * 8 + i % 2 + lane() % 4 * 2; }

// Reductions over the four threads that share a row.
INLINE float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

INLINE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// The swizzle repeats every 1,024 bytes, and wgmma takes it from the address.
INLINE char* tile_memory() { return dynamic_shared() + (USES_WGMMA ? -shared_address(dynamic_shared()) % 1024 : 0); }

// The rows that remain of a matrix in global memory, and its strides. Only a result's elements may lie apart.
struct Rows {
  T* data;
  int count, stride, element_stride;
};

// A tile is stored as panels that are 128 bytes wide. A row's chunks are swizzled, so that a column spans all banks.
template <int HEIGHT> struct Tile {
  static constexpr int BYTES = HEIGHT * PANELS * 128;
  char* bytes;

  static INLINE constexpr int offset(int row, int chunk) {
    return (chunk / 8 * HEIGHT + row) * 128 + (chunk % 8 ^ row % 8) * 16;
  }
  INLINE T* at(uint32 row, uint32 column) const { return (T*)(bytes + offset(row, column / CHUNK)) + column % CHUNK; }
  INLINE uint32 address(uint32 row, uint32 chunk) const { return shared_address(bytes) + offset(row, chunk); }

  // For wgmma: the kind of swizzle, 1,024 bytes from each eight rows to the next, and the address, in units of 16.
  INLINE uint64 descriptor(int row, int chunk) const {
    const uint32 start = (shared_address(bytes) >> 4 & 0x3fff) + (chunk / 8 * HEIGHT + row) * 8 + chunk % 8;
    return 1ull << 62 | 64ull << 32 | (1u << 16) + start;
  }

  template <class Visit> INLINE void for_own_chunks(Visit visit) const {
    UNROLL for (uint32 top = 0; top < HEIGHT; top += BLOCK / 8)
      UNROLL for (uint32 left = 0; left < CHUNKS; left += 8) {
        const uint32 row = top + threadIdx.x / 8, chunk = left + threadIdx.x % 8;
        if ((top + BLOCK / 8 <= HEIGHT || row < HEIGHT) && (left + 8 <= CHUNKS || chunk < CHUNKS))
          visit(row, chunk * CHUNK);
      }
  }

  // Starts to fill it with rows of SIZE elements, and with zeros around them.
  template <int SIZE> INLINE void load(Rows from) const {
    for_own_chunks([&](int row, int column) {
      const T* source = from.data + (row * from.stride + column);
#if IS_ALIGNED
      copy_async(at(row, column), source, row < from.count && (SIZE == WIDTH || column < SIZE));
#else
      Pack<T, CHUNK> pack;
      UNROLL for (int v = 0; v < CHUNK; ++v) pack.items[v] = row < from.count && column + v < SIZE ? source[v] : T{};
      put(at(row, column), pack);
#endif
    });
  }

  // Writes the block's sums, times a factor for each row. They pass through the tile, to leave in whole lines.
  template <int SIZE> INLINE void store(Rows to, const float (&sums)[WIDTH / 2], const float (&factors)[2]) const {
    UNROLL for (int i = 0; i < WIDTH / 2; i += 2) {
      const float pair[] = {sums[i] * factors[half_of(i)], sums[i + 1] * factors[half_of(i)]};
      ::store(at(row_of(half_of(i)), column_of(i)), pair);
    }
    __syncthreads();
    for_own_chunks([&](int row, int column) {
      UNROLL for (int v = 0; v < CHUNK; v += VECTOR) {
        T* target = to.data + (row * to.stride + (column + v) * (IS_ALIGNED ? 1 : to.element_stride));
        if (row < to.count && column + v < SIZE) put(target, fetch<VECTOR>(at(row, column) + v));
      }
    });
  }
};

// Waits for all that the block has started to load, except the latest `PENDING` groups of copies.
template <int PENDING = 0> INLINE void wait_for_tiles() {
  commit_copies(), wait_for_copies<PENDING>();
#if USES_WGMMA
  publish_to_wgmmas();
#endif
  __syncthreads();
}

// The block's own rows as a left operand. If KEEPS_OWN, they stay in registers.
struct OwnTile : Tile<ROWS> {
  uint32 kept[WIDTH / DEPTH][4];

  INLINE explicit OwnTile(char* bytes) : Tile<ROWS>{bytes} {}
  INLINE void read(uint32 (&to)[4], int k) const {
    load_matrices(to, address(threadIdx.x / 32 * 16 + lane() % 16, 2 * k + lane() / 16));
  }

  // Loads the rows into registers. Call it once the tile has arrived.
  INLINE void keep() {
    if (KEEPS_OWN) UNROLL for (int k = 0; k < WIDTH / DEPTH; ++k) read(kept[k], k);
  }
};

// One result as the left operand of the next product.
struct Rounded {
  uint32 words[STEP / DEPTH][4];

  INLINE explicit Rounded(const float (&x)[STEP / 2]) {
#if IS_HALF
    UNROLL for (int i = 0; i < STEP / 4; ++i) words[i / 4][i % 4] = packed<T>(x[2 * i], x[2 * i + 1]);
#else  // columns 2t and 2t + 1 stand in for t and t + 4, and the other operand is read to match
    UNROLL for (int i = 0; i < STEP / 2; ++i) words[i / 4][i % 2 * 2 + half_of(i)] = __float_as_uint(x[i]);
#endif
  }
};

#if USES_WGMMA

static_assert(WARPS == 4 && !KEEPS_OWN);

template <int N> INLINE void pin(float (&x)[N]) { UNROLL for (int i = 0; i < N; ++i) pin(x[i]); }

// c = a b'
INLINE void start_product(float (&c)[STEP / 2], const OwnTile& a, Tile<STEP> b) {
  begin_wgmmas();
  UNROLL for (int k = 0; k < WIDTH / DEPTH; ++k) {
    const uint64 left = a.descriptor(0, 2 * k);
    k ? wgmma<STEP, 1>(c, left, b.descriptor(0, 2 * k)) : wgmma<STEP, 0>(c, left, b.descriptor(0, 2 * k));
  }
  commit_wgmmas();
}

// c += a b
INLINE void start_adding(float (&c)[WIDTH / 2], Rounded a, Tile<STEP> b) {
  UNROLL for (int i = 0; i < STEP / 4; ++i) pin(a.words[i / 4][i % 4]);
  pin(c), begin_wgmmas();
  UNROLL for (int k = 0; k < STEP / DEPTH; ++k)
    UNROLL for (int left = 0; left < WIDTH; left += 64) {
      const uint64 right = b.descriptor(k * DEPTH, left / CHUNK);
      left + 64 <= WIDTH ? wgmma<64>(c + left / 2, a.words[k], right) : wgmma<32>(c + left / 2, a.words[k], right);
    }
  commit_wgmmas();
}

// Waits for the product into `c`, since which `LATER` others have been started.
template <int LATER = 0, int N> INLINE void finish(float (&c)[N]) { wait_for_wgmmas<LATER>(), pin(c); }

#else

// c += a b for one fragment. Strict float32 is split into two TF32 parts, and their products are added outside the
// tensor cores, which would round towards zero.
INLINE void add_product(float* sums, const uint32 (&a)[4], uint32 b0, uint32 b1) {
  float(&c)[4] = *reinterpret_cast<float(*)[4]>(sums);
#if IS_HALF
  mma<T>(c, a, b0, b1);
#else
  const auto high = [](uint32 x) { return as_tf32(__uint_as_float(x)); };
  const auto low = [&](uint32 x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(high(x))); };
  const uint32 a_high[] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
  if (!IS_STRICT) return mma<T>(c, a_high, high(b0), high(b1));
  const uint32 a_low[] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
  float term[4] = {};
  mma<T>(term, a_low, high(b0), high(b1)), mma<T>(term, a_high, low(b0), low(b1));
  mma<T>(term, a_high, high(b0), high(b1));
  UNROLL for (int i = 0; i < 4; ++i) c[i] += term[i];
#endif
}

// c = a b'
INLINE void start_product(float (&c)[STEP / 2], const OwnTile& a, Tile<STEP> b) {
  UNROLL for (int i = 0; i < STEP / 2; ++i) c[i] = 0;
  UNROLL for (int k = 0; k < WIDTH / DEPTH; ++k) {
    uint32 left[4], right[4];
    if (KEEPS_OWN) UNROLL for (int i = 0; i < 4; ++i) left[i] = a.kept[k][i];
    else a.read(left, k);
    UNROLL for (int top = 0; top < STEP; top += 16) {
      load_matrices(right, b.address(top + lane() / 16 * 8 + lane() % 8, 2 * k + lane() / 8 % 2));
      add_product(c + top / 2, left, right[0], right[1]), add_product(c + top / 2 + 4, left, right[2], right[3]);
    }
  }
}

// c += a b
INLINE void start_adding(float (&c)[WIDTH / 2], const Rounded& a, Tile<STEP> b) {
  UNROLL for (int k = 0; k < STEP / DEPTH; ++k)
    UNROLL for (int left = 0; left < WIDTH; left += 16) {
      uint32 right[4];
#if IS_HALF
      load_transposed_matrices(right, b.address(k * DEPTH + lane() % 16, left / CHUNK + lane() / 16));
#else
      UNROLL for (int i = 0; i < 4; ++i)
        right[i] = __float_as_uint(*b.at(k * DEPTH + column_of(i % 2), left + i / 2 * 8 + lane() / 4));
#endif
      add_product(c + left / 2, a.words[k], right[0], right[1]);
      add_product(c + left / 2 + 4, a.words[k], right[2], right[3]);
    }
}

template <int LATER = 0, int N> INLINE void finish(float (&)[N]) {}

#endif
