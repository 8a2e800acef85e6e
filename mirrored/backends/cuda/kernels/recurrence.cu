// A recurrence forwards: see recurrence.cuh. In each step, a block sends its part of `h` to all the blocks.

struct Operands {
  const T *x, *weights, *bias;
  const float* first[2];
  const uint8* mask;
  T* ys;
  float* last[2];
  T* sums;
  float* cs;
};

constexpr int PADDED = CLUSTER * OWN, H_PITCH = pitch_of(PADDED);

struct Buffers {
  Inbox<ROWS * H_PITCH, ROWS * PADDED * sizeof(T)> h;
  alignas(16) char terms[GATES * 2 * TERM_BYTES];

  INLINE void send(const Place& place, int step, const float (&states)[2][STATES]) {
    const auto words = as_operand<T>(states[0][0], states[1][0]);
    UNROLL for (int i = 1; i <= CLUSTER; ++i)
      h.send(step, (place.block + i) % CLUSTER, place.row_in_cluster * H_PITCH + place.unit * sizeof(T), words);
  }
};

// One step's inputs, and the cursors that read them.
struct Inputs {
  Cursor<T, GATES> x_at;
  const uint8* mask_at;
  Pair<T> x[GATES];
  uint32 mask = 1;

  INLINE Inputs(const Operands& o, const Place& place) : x_at(o.x, place, place.line(0)), mask_at(o.mask + place.line(0)) {
    read_after(0);
  }

  INLINE void read_after(int lines) {
    x_at.move(lines), mask_at += lines;
    UNROLL for (int gate = 0; gate < GATES; ++gate) x[gate] = x_at.read(gate);
    if (HAS_MASK) mask = *mask_at;
  }

  INLINE void add_up(float (&sums)[2][SUMS], const char* terms, const Pair<T> (&bias)[GATES]) const {
    UNROLL for (int gate = 0; gate < GATES; ++gate) {
      const Pack<float, 2> u = total_of<2>(terms + 2 * gate * TERM_BYTES);
      UNROLL for (int v = 0; v < 2; ++v) {
        const float past = HAS_BIAS ? u.items[v] + bias[gate][v] : u.items[v];
        if (sum_of(gate) == gate) sums[v][gate] = x[gate][v] + past;
        else sums[v][gate] = x[gate][v], sums[v][sum_of(gate)] = past;
      }
    }
  }
};

// A warp has 16 units of each gate, and half of `h`.
KERNEL __launch_bounds__(BLOCK, 1) IN_CLUSTERS recurrence(const Args<Operands> a, char*) {
  const Operands o = blockIdx.y ? a.recurrences[1] : a.recurrences[0];
  const int length = a.length, batch = a.batch, tile = threadIdx.x / 32 % OWN_TILES, half = threadIdx.x / 32 / OWN_TILES;
  const Place place(batch);
  const Resident<GATES, PADDED / 2 / DEPTH> weights([&](int gate, int row, int column) {
    return weight(o.weights, half * PADDED / 2 + column, gate, place.block * OWN + tile * 16 + row);
  });
  Pair<T> bias[GATES];
  if (HAS_BIAS) UNROLL for (int gate = 0; gate < GATES; ++gate) bias[gate] = Cursor<T, GATES>(o.bias, place, 0).read(gate);
  float states[2][STATES];
  read_states(states, o.first, place);
  Inputs next(o, place);
  Cursor<T> ys(o.ys, place, place.line(0));
  Cursor<T, SUMS> saved_sums(o.sums, place, place.line(0));
  Cursor<float> cs(o.cs, place, place.line(0));
  Buffers& buffers = after_the_weights<Buffers>();
  buffers.h.open();
  buffers.send(place, 0, states);

  for (int step = 0; step < length; ++step) {
    const Inputs now = next;
    Fragment products[GATES];
    weights.multiply(products, buffers.h.receive(step) + half * PADDED / 2 * sizeof(T), H_PITCH);
    next.read_after(step + 1 < length ? batch : 0);
    UNROLL for (int gate = 0; gate < GATES; ++gate)
      put((uint32*)(buffers.terms + place_of_product(2 * gate + half, tile)), products[gate]);
    __syncthreads();

    float sums[2][SUMS], memory[2];
    now.add_up(sums, buffers.terms, bias);
    UNROLL for (int v = 0; v < 2; ++v) {
      const Cell cell(sums[v], memory[v] = states[v][STATES - 1]);
      UNROLL for (int n = 0; n < STATES; ++n) states[v][n] = now.mask && place.exists[v] ? cell.states[n] : states[v][n];
    }
    buffers.send(place, step + 1, states);

    // This work overlaps the messages in flight.
    if (place.exists[0]) {
      ys.write(states[0][0], states[1][0]);
      if (HAS_SUMS) UNROLL for (int n = 0; n < SUMS; ++n) saved_sums.write(sums[0][n], sums[1][n], n);
      if (HAS_CS) cs.write(memory[0], memory[1]);
    }
    ys.move(batch), saved_sums.move(batch), cs.move(batch);
    next.x_at.announce(step + 1 + AHEAD < length ? AHEAD * batch : 0);
  }
  write_states(states, o.last, place);
  buffers.h.receive(length);
  buffers.h.close();
}
