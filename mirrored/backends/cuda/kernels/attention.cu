// softmax(q k') v, a tile of keys at a time. Each row's sums are rescaled whenever its largest score rises.

// The online softmax of a thread's two rows.
struct RunningSoftmax {
  float top[2] = {-infinity(), -infinity()}, total[2] = {};

  // The scores become their powers, and `sums` are brought to the same scale.
  INLINE void add(float (&x)[ITEMS], float (&sums)[WIDTH / 2], float unit) {
    const float to_exponent = unit * LOG2_E;
    float highest[] = {top[0], top[1]}, shift[2], decay[2];
    UNROLL for (int i = 0; i < ITEMS; ++i) highest[half_of(i)] = fmaxf(highest[half_of(i)], x[i]);
    UNROLL for (int half = 0; half < 2; ++half) {
      const float raised = row_max(highest[half]);
      shift[half] = raised == -infinity() ? 0 : raised;
      decay[half] = exp2_fast((top[half] - shift[half]) * to_exponent);
      top[half] = raised, total[half] *= decay[half];
    }
    UNROLL for (int i = 0; i < ITEMS; ++i) {
      const float from = shift[half_of(i)];  // a bias may be so large that only the difference has any digits
      x[i] = exp2_fast(HAS_BIAS ? (x[i] - from) * to_exponent : fmaf(x[i], to_exponent, -from * to_exponent));
      total[half_of(i)] += x[i];
    }
    UNROLL for (int i = 0; i < WIDTH / 2; ++i) sums[i] *= decay[half_of(i)];
  }

  INLINE void write_logarithm(float* to, int half, float unit) const {
    const float largest = total[half] ? top[half] * unit : BLIND, rest = total[half] ? logf(total[half]) : 0;
    if (HAS_BIAS) to[0] = largest, to[1] = rest;
    else to[0] = largest + rest;
  }
};

// For rows with every key masked: adds all the values, with equal weights.
INLINE void look_everywhere(const Dropout& dropout, float (&sums)[WIDTH / 2], const bool (&is_blind)[2], char* memory) {
  const Args& a = dropout.a;
  const Share own = dropout.own;
  const auto load = [&](int left) {
    const Tile<STEP> values{memory + left / STEP % 2 * Tile<STEP>::BYTES};
    values.load<VALUE_SIZE>(a.v.from(own.batch, own.head / a.group, left));
    return values;
  };
  Tile<STEP> next = load(0);
  for (int left = 0; left < a.keys; left += STEP) {
    wait_for_tiles();
    const Tile<STEP> values = next;
    if (left + STEP < a.keys) next = load(left + STEP);
    const uint32 kept = dropout.kept({own.head, left});
    float weights[ITEMS];
    UNROLL for (int i = 0; i < ITEMS; ++i) weights[i] = if_kept(is_blind[half_of(i)], kept, i);
    start_adding(sums, Rounded(weights), values), finish(sums);
  }
}

KERNEL __launch_bounds__(BLOCK, RESIDENT_BLOCKS) attention(const Args a, char* scratch) {
  const Share own = share_of_block(a);
  const int key_head = own.head / a.group;
  OwnTile queries(tile_memory());
  char* const stages = queries.bytes + OwnTile::BYTES;
  const auto keys = [&](int stage) { return Tile<STEP>{stages + 2 * stage * Tile<STEP>::BYTES}; };
  const auto values = [&](int stage) { return Tile<STEP>{stages + (2 * stage + 1) * Tile<STEP>::BYTES}; };
  const auto load = [&](Place at, int stage) {
    keys(stage).load<KEY_SIZE>(a.k.from(own.batch, key_head, at.left));
    values(stage).load<VALUE_SIZE>(a.v.from(own.batch, key_head, at.left));
  };
  queries.load<KEY_SIZE>(a.q.from(own.batch, own.head, own.top));
  Walk walk(a, own, scratch);
  walk.load_first(load);
  const Dropout dropout(a, own, scratch);
  walk.wait(), queries.keep();

  RunningSoftmax softmax;
  float sums[WIDTH / 2] = {};
  for (; walk.reaches(walk.now()); walk.advance()) {
    float x[ITEMS], slopes[ITEMS];
    start_product(x, queries, keys(walk.stage));
    walk.load_ahead(load);
    const uint32 visible = walk.visible(), kept = dropout.kept(walk.now());
    finish(x);
    make_scores(x, slopes, walk, visible);
    softmax.add(x, sums, unit_of_scores(a));
    UNROLL for (int i = 0; i < ITEMS; ++i) x[i] = if_kept(x[i], kept, i);
    start_adding(sums, Rounded(x), values(walk.stage)), finish(sums);
  }

  bool is_blind[2];
  float factors[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const int query = own.row(half);
    softmax.total[half] = row_sum(softmax.total[half]), is_blind[half] = softmax.total[half] == 0;
    factors[half] = a.gain / (is_blind[half] ? a.keys : softmax.total[half]);
    float* to = a.log_totals + ((own.batch * a.heads + own.head) * a.queries + query) * (1 + HAS_BIAS);
    if (query < a.queries && lane() % 4 == 0) softmax.write_logarithm(to, half, unit_of_scores(a));
  }
  if (BLIND_LOOKS_EVERYWHERE && __syncthreads_or(is_blind[0] || is_blind[1]))
    look_everywhere(dropout, sums, is_blind, stages);
  queries.store<VALUE_SIZE>(a.y.from(own.batch, own.head, own.top), sums, factors);
}
