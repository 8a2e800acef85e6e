// A recurrent cell along whole sequences, forwards or for its gradient, in one launch.
//
// Rows of the batch never meet, so each 8 have a cluster to themselves, and no cluster waits for another. Each block
// owns OWN units, and keeps on the chip the columns of the recurrent kernel that feed their gates. A thread has the
// states of two neighbouring units in one row. Units and rows past the end count as zeros.
//
// Forwards, a block sends its part of `h` to all the blocks. Backwards, it multiplies the gradients of its own gates by
// the same columns, and sends each block a term of its `dh`.

typedef CELL<ACTIVATION> Cell;
constexpr int GATES = Cell::GATES, SUMS = Cell::SUMS, STATES = Cell::STATES;
constexpr int ROWS = 8, PADDED = CLUSTER * OWN, OWN_TILES = OWN / 16;
constexpr int AHEAD = 6;  // the steps by which a read is announced to the cache

// Each of the two recurrences of a launch has its own of these. What is absent is null.
struct Forward {
  const T *x, *weights, *bias;
  const float* first[2];
  const uint8* mask;
  T* ys;
  float* last[2];
  T* sums;
  float* cs;
};

struct Backward {
  const T *sums, *weights;
  const float* cs;
  const T *hs, *dy;
  const float* d_last[2];
  const uint8* mask;
  T *dx, *du;
  float* d_first[2];
};

template <class Operands> struct Args {
  int64 length, batch;
  Operands recurrences[2];
};

// The sum that a gate's block of the recurrent product goes into.
__device__ constexpr int sum_of(int gate) { return gate == GATES - 1 ? SUMS - 1 : gate; }

// Two neighbours as they lie in memory. They are unpacked a step later, so that nothing waits for the read.
template <class X> struct Pair {
  Pack<uint32, sizeof(X) / 2> words;

  INLINE float operator[](int v) const {
    if constexpr (sizeof(X) == 4) return __uint_as_float(words.items[v]);
    else return widen(X{(uint16)(words.items[0] >> 16 * v)});
  }
};

// A thread's place. A `line` is a row in one of the steps, and a tensor's lines have `blocks` times UNITS elements.
struct Place {
  int block, row_in_cluster, unit_in_block, row, unit, count;

  INLINE Place(int batch) {
    block = blockIdx.x % CLUSTER;
    row_in_cluster = threadIdx.x / OWN * 2 + threadIdx.x % 2, unit_in_block = threadIdx.x % OWN / 2 * 2;
    row = blockIdx.x / CLUSTER * ROWS + row_in_cluster, unit = block * OWN + unit_in_block;
    count = row < batch ? clip(UNITS - unit, 3) : 0;
  }

  template <class X> INLINE X* in(X* tensor, int line, int blocks, int number) const {
    return tensor + unit + (int64)line * (blocks * UNITS) + number * UNITS;
  }

  template <class X> INLINE Pair<X> read(const X* tensor, int line, int blocks = 1, int number = 0) const {
    Pair<X> pair = {};
    const X* from = in(tensor, line, blocks, number);
    if constexpr (UNITS % 2 == 0) {
      if (count) pair.words = fetch<sizeof(X) / 2>((const uint32*)from);
    } else {
      UNROLL for (int v = 0; v < 2; ++v) {
        if constexpr (sizeof(X) == 4) pair.words.items[v] = v < count ? __float_as_uint(from[v]) : 0;
        else pair.words.items[0] |= v < count ? (uint32)from[v].bits << 16 * v : 0;
      }
    }
    return pair;
  }

  template <class X> INLINE void announce(const X* tensor, int line, int blocks = 1, int number = 0) const {
    if (count) asm volatile("prefetch.global.L2 [%0];" : : "l"(in(tensor, line, blocks, number)));
  }

  template <class X> INLINE void write(X* tensor, float first, float second, int line, int blocks = 1, int number = 0) const {
    X* to = in(tensor, line, blocks, number);
    if constexpr (UNITS % 2 == 0) {
      if (!count) return;
      if constexpr (sizeof(X) == 4) put(to, Pack<float, 2>{first, second});
      else *(uint32*)to = packed<X>(first, second);
    } else {
      if (count > 0) to[0] = narrow<X>(first);
      if (count > 1) to[1] = narrow<X>(second);
    }
  }

  INLINE uint32 read_mask(const uint8* mask, int line) const { return mask && count ? mask[line] : 0; }
};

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

constexpr int H_PITCH = pitch_of(PADDED);

struct ForwardBuffers {
  Inbox<ROWS * H_PITCH, ROWS * PADDED * sizeof(T)> h;
  alignas(16) char terms[GATES * 2 * TERM_BYTES];

  INLINE void send(const Place& at, int step, float first, float second) {
    const auto words = as_operand<T>(first, second);
    UNROLL for (int i = 1; i <= CLUSTER; ++i)
      h.send(step, (at.block + i) % CLUSTER, at.row_in_cluster * H_PITCH + at.unit * sizeof(T), words);
  }
};

struct ForwardInputs {
  Pair<T> x[GATES];
  uint32 mask;

  INLINE ForwardInputs(const Forward& o, const Place& at, int line) : mask(at.read_mask(o.mask, line)) {
    UNROLL for (int gate = 0; gate < GATES; ++gate) x[gate] = at.read(o.x, line, GATES, gate);
  }
};

// A warp has 16 units of each gate, and half of `h`.
KERNEL __launch_bounds__(BLOCK, 1) IN_CLUSTERS recurrence(const Args<Forward> a, char*) {
  const Forward o = blockIdx.y ? a.recurrences[1] : a.recurrences[0];
  const int length = a.length, batch = a.batch, tile = threadIdx.x / 32 % OWN_TILES, half = threadIdx.x / 32 / OWN_TILES;
  const Place at(batch);
  const Resident<GATES, PADDED / 2 / DEPTH> weights([&](int gate, int row, int column) {
    return weight(o.weights, half * PADDED / 2 + column, gate, at.block * OWN + tile * 16 + row);
  });
  float states[2][STATES];
  Pair<T> bias[GATES] = {};
  UNROLL for (int n = 0; n < STATES; ++n) {
    const Pair<float> first = at.read(o.first[n], at.row);
    states[0][n] = first[0], states[1][n] = first[1];
  }
  UNROLL for (int gate = 0; gate < GATES; ++gate) if (SUMS > GATES && o.bias) bias[gate] = at.read(o.bias, 0, GATES, gate);
  ForwardBuffers& buffers = after_the_weights<ForwardBuffers>();
  buffers.h.open();
  buffers.send(at, 0, states[0][0], states[1][0]);
  ForwardInputs inputs(o, at, at.row);

  for (int step = 0, line = at.row; step < length; ++step, line += batch) {
    Fragment products[GATES];
    weights.multiply(products, buffers.h.receive(step) + half * PADDED / 2 * sizeof(T), H_PITCH);
    UNROLL for (int gate = 0; gate < GATES; ++gate)
      put((uint32*)(buffers.terms + place_of_product(2 * gate + half, tile)), products[gate]);
    __syncthreads();

    float sums[2][SUMS], memory[2];
    UNROLL for (int gate = 0; gate < GATES; ++gate) {
      const Pack<float, 2> u = total_of<2>(buffers.terms + 2 * gate * TERM_BYTES);
      UNROLL for (int v = 0; v < 2; ++v) {
        const float x = inputs.x[gate][v], past = SUMS > GATES ? u.items[v] + bias[gate][v] : u.items[v];
        if (sum_of(gate) == gate) sums[v][gate] = x + past;
        else sums[v][gate] = x, sums[v][sum_of(gate)] = past;
      }
    }
    UNROLL for (int v = 0; v < 2; ++v) {
      const Cell cell(sums[v], memory[v] = states[v][STATES - 1]);
      UNROLL for (int n = 0; n < STATES; ++n) states[v][n] = inputs.mask || !o.mask ? cell.states[n] : states[v][n];
    }
    if (step + 1 < length) {
      buffers.send(at, step + 1, states[0][0], states[1][0]);
      inputs = ForwardInputs(o, at, line + batch);
    }

    // While the messages travel.
    at.write(o.ys, states[0][0], states[1][0], line);
    if (o.sums) {
      UNROLL for (int n = 0; n < SUMS; ++n) at.write(o.sums, sums[0][n], sums[1][n], line, SUMS, n);
      if (STATES > 1) at.write(o.cs, memory[0], memory[1], line);
    }
    if (step + AHEAD < length)
      UNROLL for (int gate = 0; gate < GATES; ++gate) at.announce(o.x, line + AHEAD * batch, GATES, gate);
  }
  UNROLL for (int n = 0; n < STATES; ++n) at.write(o.last[n], states[0][n], states[1][n], at.row);
  buffers.h.close();
}

// A warp has a few tiles of `dh` or, if the block is alone, one tile and half of the gates.
constexpr int HALVES = CLUSTER > 1 ? 1 : 2, TERMS = CLUSTER * HALVES, GRAD_TILES = TERMS / 2;
constexpr int GRAD_DEPTH = GATES * OWN / HALVES, DU_PITCH = pitch_of(GATES * OWN);

struct BackwardBuffers {
  Inbox<TERMS * TERM_BYTES, TERMS * ROWS * OWN * sizeof(float)> dh;
  alignas(16) char du[2][ROWS * DU_PITCH];  // one warp may be a step ahead of another

  INLINE void add_received(float (&d_states)[2][STATES], int round) {
    const Pack<float, 2> total = total_of<TERMS>(dh.receive(round));
    UNROLL for (int v = 0; v < 2; ++v) d_states[v][0] += total.items[v];
  }
};

struct BackwardInputs {
  Pair<T> sums[SUMS], h = {}, dy = {};
  Pair<float> c = {};
  uint32 mask;

  INLINE BackwardInputs(const Backward& o, const Place& at, int line) : mask(at.read_mask(o.mask, line)) {
    UNROLL for (int n = 0; n < SUMS; ++n) sums[n] = at.read(o.sums, line, SUMS, n);
    if (STATES > 1) c = at.read(o.cs, line);
    if (SUMS > GATES) h = at.read(o.hs, line);
    if (o.dy) dy = at.read(o.dy, line);
  }

  static INLINE void announce(const Backward& o, const Place& at, int line) {
    UNROLL for (int n = 0; n < SUMS; ++n) at.announce(o.sums, line, SUMS, n);
    if (STATES > 1) at.announce(o.cs, line);
    if (SUMS > GATES) at.announce(o.hs, line);
    if (o.dy) at.announce(o.dy, line);
  }

  INLINE Cell cell(int v) const {
    float own[SUMS];
    UNROLL for (int n = 0; n < SUMS; ++n) own[n] = sums[n][v];
    return Cell(own, STATES > 1 ? c[v] : h[v]);
  }
};

KERNEL __launch_bounds__(BLOCK, 1) IN_CLUSTERS recurrence_grad(const Args<Backward> a, char*) {
  const Backward o = blockIdx.y ? a.recurrences[1] : a.recurrences[0];
  const int length = a.length, batch = a.batch, warp = threadIdx.x / 32;
  const int first_tile = HALVES > 1 ? warp % OWN_TILES : warp * GRAD_TILES, half = HALVES > 1 ? warp / OWN_TILES : 0;
  const Place at(batch);
  const Resident<GRAD_TILES, GRAD_DEPTH / DEPTH> weights([&](int tile, int row, int column) {
    column += half * GRAD_DEPTH;
    return weight(o.weights, (first_tile + tile) * 16 + row, column / OWN, at.block * OWN + column % OWN);
  });
  float d_states[2][STATES];
  UNROLL for (int n = 0; n < STATES; ++n) {
    const Pair<float> last = at.read(o.d_last[n], at.row);
    d_states[0][n] = last[0], d_states[1][n] = last[1];
  }
  BackwardBuffers& buffers = after_the_weights<BackwardBuffers>();
  buffers.dh.open();
  int line = (length - 1) * batch + at.row;
  BackwardInputs inputs(o, at, line);

  for (int round = 0; round < length; ++round, line -= batch) {
    // While the messages travel.
    const Cell cells[] = {inputs.cell(0), inputs.cell(1)};
    const bool counts = inputs.mask || !o.mask;
    UNROLL for (int v = 0; v < 2; ++v) d_states[v][0] += inputs.dy[v];
    if (round + 1 < length) inputs = BackwardInputs(o, at, line - batch);
    if (round + AHEAD < length) BackwardInputs::announce(o, at, line - AHEAD * batch);

    if (round) buffers.add_received(d_states, round - 1);
    float d_sums[2][SUMS] = {};
    if (counts) UNROLL for (int v = 0; v < 2; ++v) cells[v].pull_back(d_states[v], d_sums[v]);
    char* const du = buffers.du[round & 1];
    UNROLL for (int gate = 0; gate < GATES; ++gate)
      put((uint32*)(du + at.row_in_cluster * DU_PITCH + (gate * OWN + at.unit_in_block) * sizeof(T)),
          as_operand<T>(d_sums[0][sum_of(gate)], d_sums[1][sum_of(gate)]));
    __syncthreads();

    Fragment products[GRAD_TILES];
    weights.multiply(products, du + half * GRAD_DEPTH * sizeof(T), DU_PITCH);
    UNROLL for (int i = 0; i < GRAD_TILES; ++i) {
      const int tile = first_tile + i;
      buffers.dh.send(round, tile / OWN_TILES, place_of_product(at.block + half, tile % OWN_TILES), products[i]);
    }
    UNROLL for (int gate = 0; gate < GATES; ++gate) {
      at.write(o.dx, d_sums[0][gate], d_sums[1][gate], line, GATES, gate);
      if (SUMS > GATES) at.write(o.du, d_sums[0][sum_of(gate)], d_sums[1][sum_of(gate)], line, GATES, gate);
    }
  }
  buffers.add_received(d_states, length - 1);
  UNROLL for (int n = 0; n < STATES; ++n) at.write(o.d_first[n], d_states[0][n], d_states[1][n], at.row);
  buffers.dh.close();
}
