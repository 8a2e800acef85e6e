// The gradients of attention's keys and values, and of its bias.

INLINE void load_statistics(float* to, const Args& a, char* scratch, int batch, Place at) {
  UNROLL for (int first = 0; first < STATISTICS * STEP; first += 4 * BLOCK) {
    const uint32 index = first + 4 * threadIdx.x, query = at.left + index % STEP;
    const float* from = statistics_of(a, scratch, batch, at.head) + (index / STEP * padded_queries(a) + query);
    if (index < STATISTICS * STEP) copy_async(to + index, from, query < a.queries);
  }
}

// One statistic, for each of a thread's items.
struct ByColumn {
  Pack<float, 2> pairs[ITEMS / 4];

  INLINE ByColumn(const Stage& stage, Statistic which) {
    UNROLL for (int i = 0; i < ITEMS; i += 4) pairs[i / 4] = fetch<2>(stage.statistics + which * STEP + column_of(i));
  }
  INLINE float operator[](int i) const { return pairs[i / 4].items[i % 2]; }
};

// Accumulates the gradient of a bias that all queries share.
INLINE void add_bias_gradient(const float (&dx)[ITEMS], const Walk& walk, char* scratch) {
  const Args& a = walk.a;
  float totals[2] = {};
  UNROLL for (int i = 0; i < ITEMS; ++i) totals[half_of(i)] += dx[i];
  UNROLL for (int half = 0; half < 2; ++half) {
    const float total = row_sum(totals[half]);
    if (walk.own.row(half) < a.keys && lane() % 4 == 0)
      *bias_sum(a, scratch, walk.own.batch * a.heads + walk.now().head, 0, walk.own.row(half)) += total;
  }
}

// The sums for both would not fit in the registers if heads are wide. Then one launch MAKES_DK and another MAKES_DV.
KERNEL __launch_bounds__(BLOCK, RESIDENT_BLOCKS) attention_key_grad(const Args a, char* scratch) {
  const Share own = share_of_block(a);
  OwnTile keys(tile_memory()), values(tile_memory() + OwnTile::BYTES);
  const Dropout dropout(a, own, scratch);
  const auto load = [&](Place at, int number) {
    const Stage stage(number);
    stage.first.load<KEY_SIZE>(a.q.from(own.batch, at.head, at.left));
    stage.second.load<VALUE_SIZE>(a.dy.from(own.batch, at.head, at.left));
    load_statistics(stage.statistics, a, scratch, own.batch, at);
    dropout.load(stage.kept, at);
  };
  keys.load<KEY_SIZE>(a.k.from(own.batch, own.head, own.top));
  if (MAKES_DK) values.load<VALUE_SIZE>(a.v.from(own.batch, own.head, own.top));
  Walk walk(a, own, scratch);
  walk.load_first(load);
  walk.wait(), keys.keep();
  if (MAKES_DK) values.keep();

  float dk[WIDTH / 2] = {}, dv[WIDTH / 2] = {};
  for (; walk.reaches(walk.now()); walk.advance()) {
    const Stage stage(walk.stage);
    float x[ITEMS], dx[ITEMS], slopes[ITEMS], weights[ITEMS];
    start_product(x, keys, stage.first);
    if (MAKES_DK) start_product(dx, values, stage.second);
    walk.load_ahead(load);
    const uint32 visible = walk.visible(), kept = dropout.kept(walk.now(), stage.kept);
    finish(x);
    if (MAKES_DK) finish(dx);
    make_scores(x, slopes, walk, visible);
    const ByColumn exponent(stage, EXPONENT), top(stage, HAS_BIAS ? TOP : EXPONENT);
    UNROLL for (int i = 0; i < ITEMS; ++i) {
      x[i] = probability(a, x[i], exponent[i], top[i]);
      const bool is_blind = BLIND_LOOKS_EVERYWHERE && (HAS_BIAS ? top[i] == BLIND : exponent[i] == -LOG2_E * BLIND);
      weights[i] = if_kept(is_blind ? 1.0f / a.keys : x[i], kept, i);
    }
    const Rounded rounded_weights(weights);
    if (MAKES_DK) {
      const ByColumn expected(stage, EXPECTED);
      UNROLL for (int i = 0; i < ITEMS; ++i) dx[i] = score_gradient(a, x[i], if_kept(dx[i], kept, i), expected[i]);
      if (SUMS_BIAS_GRADIENT) add_bias_gradient(dx, walk, scratch);
      if (HAS_SOFT_CAP) UNROLL for (int i = 0; i < ITEMS; ++i) dx[i] *= slopes[i];
    }
    // The first product waits for both operands. If it started earlier, their registers would all be in use at once.
    const Rounded rounded_gradients(MAKES_DK ? dx : weights);
    if (MAKES_DV) start_adding(dv, rounded_weights, stage.second);
    if (MAKES_DK) start_adding(dk, rounded_gradients, stage.first), finish(dk);
    if (MAKES_DV) finish(dv);
  }
  if (MAKES_DK) keys.store<KEY_SIZE>(a.dk.from(own.batch, own.head, own.top), dk, {a.scale, a.scale});
  if (MAKES_DV) values.store<VALUE_SIZE>(a.dv.from(own.batch, own.head, own.top), dv, {a.gain, a.gain});
}

// Adds up those sums over the rows and heads that share the bias.
KERNEL attention_bias_grad(const Args a, char* scratch) {
  const int batches = a.bias.batch ? a.batches : 1, heads = a.bias.head ? a.heads : 1;
  int64 index = thread_index();
  const int key = peel(index, a.keys), query = peel(index, a.bias.query ? a.queries : 1);
  const int head = peel(index, heads), batch = index;
  if (batch >= batches) return;
  float total = 0;
  for (int b = batch; b < a.batches; b += batches)
    for (int h = head; h < a.heads; h += heads) total += *bias_sum(a, scratch, b * a.heads + h, query, key);
  a.bias_gradient.row(batch, head, key)[query * a.bias_gradient.query] = total;
}
