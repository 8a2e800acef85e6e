// The gradient of a recurrence: see recurrence.cuh. In each step, a block multiplies the gradients of its own gates by
// its columns of the recurrent kernel, and sends each block a term of its `dh`.

struct Operands {
  const T *sums, *weights;
  const float* cs;
  const T *hs, *dy;
  const float* d_last[2];
  const uint8* mask;
  T *dx, *du;
  float* d_first[2];
};

// A warp has a few tiles of `dh` or, if the block is alone, one tile and half of the gates.
constexpr int HALVES = CLUSTER > 1 ? 1 : 2, TERMS = CLUSTER * HALVES, TILES = TERMS / 2;
constexpr int COLUMNS = GATES * OWN / HALVES, DU_PITCH = pitch_of(GATES * OWN);

struct Buffers {
  Inbox<TERMS * TERM_BYTES, TERMS * ROWS * OWN * sizeof(float)> dh;
  alignas(16) char du[2][ROWS * DU_PITCH];  // one warp may be a step ahead of another

  INLINE void add_received(float (&d_states)[2][STATES], int round) {
    const Pack<float, 2> total = total_of<TERMS>(dh.receive(round));
    UNROLL for (int v = 0; v < 2; ++v) d_states[v][0] += total.items[v];
  }
};

// One step's inputs, and the cursors that read them.
struct Inputs {
  Cursor<T, SUMS> sums_at;
  Cursor<float> c_at;
  Cursor<T> h_at, dy_at;
  const uint8* mask_at;
  Pair<T> sums[SUMS], h = {}, dy;
  Pair<float> c;
  uint32 mask = 1;

  INLINE Inputs(const Operands& o, const Place& place, int64 line)
      : sums_at(o.sums, place, line), c_at(o.cs, place, line), h_at(o.hs, place, line), dy_at(o.dy, place, line),
        mask_at(o.mask + line) {
    read_after(0);
  }

  INLINE void read_after(int lines) {
    sums_at.move(lines), c_at.move(lines), h_at.move(lines), dy_at.move(lines), mask_at += lines;
    UNROLL for (int n = 0; n < SUMS; ++n) sums[n] = sums_at.read(n);
    if (HAS_CS) c = c_at.read();
    if (HAS_DU) h = h_at.read();
    if (HAS_DY) dy = dy_at.read();
    if (HAS_MASK) mask = *mask_at;
  }

  INLINE void announce(int lines) const {
    sums_at.announce(lines);
    if (HAS_CS) c_at.announce(lines);
    if (HAS_DU) h_at.announce(lines);
    if (HAS_DY) dy_at.announce(lines);
  }

  INLINE Cell cell(int v) const {
    float own[SUMS];
    UNROLL for (int n = 0; n < SUMS; ++n) own[n] = sums[n][v];
    return Cell(own, HAS_CS ? c[v] : h[v]);
  }
};

INLINE void pull_back_if(bool counts, const Cell& cell, float (&d_states)[STATES], float (&d_sums)[SUMS]) {
  float d_old[STATES];
  UNROLL for (int n = 0; n < STATES; ++n) d_old[n] = d_states[n];
  cell.pull_back(d_old, d_sums);
  UNROLL for (int n = 0; n < STATES; ++n) d_states[n] = counts ? d_old[n] : d_states[n];
  UNROLL for (int n = 0; n < SUMS; ++n) d_sums[n] = counts ? d_sums[n] : 0;
}

KERNEL __launch_bounds__(BLOCK, 1) IN_CLUSTERS recurrence_grad(const Args<Operands> a, char*) {
  const Operands o = blockIdx.y ? a.recurrences[1] : a.recurrences[0];
  const int length = a.length, batch = a.batch, warp = threadIdx.x / 32;
  const int first_tile = HALVES > 1 ? warp % OWN_TILES : warp * TILES, half = HALVES > 1 ? warp / OWN_TILES : 0;
  const Place place(batch);
  const Resident<TILES, COLUMNS / DEPTH> weights([&](int tile, int row, int column) {
    column += half * COLUMNS;
    return weight(o.weights, (first_tile + tile) * 16 + row, column / OWN, place.block * OWN + column % OWN);
  });
  float d_states[2][STATES];
  read_states(d_states, o.d_last, place);
  Inputs inputs(o, place, place.line(length - 1));
  Cursor<T, GATES> dx(o.dx, place, place.line(length - 1)), du(o.du, place, place.line(length - 1));
  Buffers& buffers = after_the_weights<Buffers>();
  buffers.dh.open();

  for (int round = 0; round < length; ++round) {
    // This work overlaps the messages in flight.
    const Cell cells[] = {inputs.cell(0), inputs.cell(1)};
    const bool counts = inputs.mask;
    if (HAS_DY) UNROLL for (int v = 0; v < 2; ++v) d_states[v][0] += inputs.dy[v];
    inputs.announce(round + AHEAD < length ? -AHEAD * batch : 0);

    if (round) buffers.add_received(d_states, round - 1);
    inputs.read_after(round + 1 < length ? -batch : 0);
    float d_sums[2][SUMS];
    UNROLL for (int v = 0; v < 2; ++v) pull_back_if(counts && place.exists[v], cells[v], d_states[v], d_sums[v]);
    char* const vectors = buffers.du[round & 1];
    UNROLL for (int gate = 0; gate < GATES; ++gate)
      put((uint32*)(vectors + place.row_in_cluster * DU_PITCH + (gate * OWN + place.unit_in_block) * sizeof(T)),
          as_operand<T>(d_sums[0][sum_of(gate)], d_sums[1][sum_of(gate)]));
    __syncthreads();

    Fragment products[TILES];
    weights.multiply(products, vectors + half * COLUMNS * sizeof(T), DU_PITCH);
    UNROLL for (int i = 0; i < TILES; ++i) {
      const int tile = first_tile + i;
      buffers.dh.send(round, tile / OWN_TILES, place_of_product(place.block + half, tile % OWN_TILES), products[i]);
    }
    if (place.exists[0]) UNROLL for (int gate = 0; gate < GATES; ++gate) {
      dx.write(d_sums[0][gate], d_sums[1][gate], gate);
      if (HAS_DU) du.write(d_sums[0][sum_of(gate)], d_sums[1][sum_of(gate)], gate);
    }
    dx.move(-batch), du.move(-batch);
  }
  buffers.add_received(d_states, length - 1);
  write_states(d_states, o.d_first, place);
  buffers.dh.close();
}
