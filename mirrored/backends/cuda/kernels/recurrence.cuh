// What the kernels share that run a recurrent cell along whole sequences, forwards or for its gradient, in one launch.
//
// Rows of the batch never meet, so each 8 have a cluster to themselves, and no cluster waits for another. Each block
// owns OWN units, and keeps on the chip the columns of the recurrent kernel that feed their gates. A thread has the
// states of two neighbouring units in one row.
//
// A step takes about as long as one read of global memory. So reads are a step ahead, and have no condition, which
// would make the compiler wait for them. A thread past the last unit or row reads another's data, as a masked step.

typedef CELL<ACTIVATION> Cell;
constexpr int GATES = Cell::GATES, SUMS = Cell::SUMS, STATES = Cell::STATES;
constexpr int ROWS = 8, OWN_TILES = OWN / 16;
constexpr int AHEAD = 6;  // the prefetch distance, in steps

// Each of a launch's two recurrences has operands of its own. Those that are absent are null.
template <class Operands> struct Args {
  int64 length, batch;
  Operands recurrences[2];
};

// The sum that a gate's block of the recurrent product goes into.
__device__ constexpr int sum_of(int gate) { return gate == GATES - 1 ? SUMS - 1 : gate; }

struct Place {
  int batch, block, row_in_cluster, unit_in_block, row, unit;
  bool exists[2];

  INLINE Place(int batch) : batch(batch), block(blockIdx.x % CLUSTER) {
    row_in_cluster = threadIdx.x / OWN * 2 + threadIdx.x % 2, unit_in_block = threadIdx.x % OWN / 2 * 2;
    row = blockIdx.x / CLUSTER * ROWS + row_in_cluster, unit = block * OWN + unit_in_block;
    exists[0] = row < batch && unit < UNITS, exists[1] = exists[0] && (UNITS % 2 == 0 || unit + 1 < UNITS);
  }

  // The index of this thread's row among the rows of all the steps.
  INLINE int64 line(int step) const { return (int64)step * batch + (exists[0] ? row : 0); }
};

// Two neighbours as they came from memory, in one word if they can be read as one.
template <class X> struct Pair {
  static constexpr int WORDS = sizeof(X) == 2 && UNITS % 2 == 0 ? 1 : 2;
  Pack<uint32, WORDS> words;

  INLINE float operator[](int v) const {
    if constexpr (sizeof(X) == 4) return __uint_as_float(words.items[v]);
    else return widen(X{(uint16)(WORDS == 1 ? words.items[0] >> 16 * v : words.items[v % WORDS])});
  }
};

// A thread's two units in one line of a tensor, whose lines have BLOCKS times UNITS elements.
template <class X, int BLOCKS = 1> struct Cursor {
  X* at;
  const Place& place;

  INLINE Cursor(const X* tensor, const Place& place, int64 line)
      : at((X*)tensor + line * (BLOCKS * UNITS) + (place.exists[0] ? place.unit : 0)), place(place) {}

  INLINE void move(int lines) { at += (int64)lines * (BLOCKS * UNITS); }

  INLINE Pair<X> read(int block = 0) const {
    const X* from = at + block * UNITS;
    if constexpr (UNITS % 2 == 0) return {fetch<Pair<X>::WORDS>((const uint32*)from)};
    else if constexpr (sizeof(X) == 2) return {from[0].bits, from[place.exists[1]].bits};
    else return {__float_as_uint(from[0]), __float_as_uint(from[place.exists[1]])};
  }

  INLINE void announce(int lines) const {
    UNROLL for (int block = 0; block < BLOCKS; ++block)
      asm volatile("prefetch.global.L2 [%0];" : : "l"(at + (int64)lines * (BLOCKS * UNITS) + block * UNITS));
  }

  // Call this only if the first of the two units exists.
  INLINE void write(float first, float second, int block = 0) const {
    X* const to = at + block * UNITS;
    if constexpr (UNITS % 2) {
      to[0] = narrow<X>(first);
      if (place.exists[1]) to[1] = narrow<X>(second);
    } else if constexpr (sizeof(X) == 4) {
      put(to, Pack<float, 2>{first, second});
    } else {
      *(uint32*)to = packed<X>(first, second);
    }
  }
};

INLINE void read_states(float (&states)[2][STATES], const float* const (&from)[2], const Place& place) {
  UNROLL for (int n = 0; n < STATES; ++n) {
    const Pair<float> pair = Cursor<float>(from[n], place, place.line(0)).read();
    UNROLL for (int v = 0; v < 2; ++v) states[v][n] = place.exists[v] ? pair[v] : 0;
  }
}

INLINE void write_states(const float (&states)[2][STATES], float* const (&to)[2], const Place& place) {
  UNROLL for (int n = 0; n < STATES; ++n)
    if (place.exists[0]) Cursor<float>(to[n], place, place.line(0)).write(states[0][n], states[1][n]);
}

INLINE T weight(const T* weights, int from, int gate, int to) {
  return from < UNITS && to < UNITS ? weights[(from * GATES + gate) * UNITS + to] : T{};
}

// Products pass through shared memory, from the lanes that compute them to the threads that own their units. A term
// has a float for each of a block's units in each row.
constexpr int TERM_PITCH = 8 * OWN + 32, TERM_BYTES = 4 * TERM_PITCH;

INLINE int place_of_product(int term, int tile) {
  return term * TERM_BYTES + threadIdx.x % 4 * TERM_PITCH + (tile * 8 + threadIdx.x % 32 / 4) * 16;
}

template <int COUNT> INLINE Pack<float, 2> total_of(const char* terms) {
  const char* own = terms + threadIdx.x / OWN * TERM_PITCH + threadIdx.x % OWN * 8;
  if constexpr (COUNT == 1) {
    return fetch<2>((const float*)own);
  } else {
    const auto a = total_of<COUNT / 2>(terms), b = total_of<COUNT / 2>(terms + COUNT / 2 * TERM_BYTES);
    return {a.items[0] + b.items[0], a.items[1] + b.items[1]};
  }
}

template <class Buffers> INLINE Buffers& after_the_weights() {
  constexpr int START = (FRAGMENTS - HELD) * BLOCK * sizeof(Fragment);
  static_assert(START + sizeof(Buffers) <= SHARED_BYTES);
  return *(Buffers*)(dynamic_shared() + START);
}
