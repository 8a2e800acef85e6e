// The gradient of attention's queries, and the statistics of each query that the keys' kernel needs.

INLINE void find_statistics(float (&found)[3], const Args& a, char* scratch, Share own, int half) {
  const int query = min(own.row(half), a.queries - 1);
  const T *y = a.y.at(own.batch, own.head, query), *dy = a.dy.at(own.batch, own.head, query);
  const float* log_total = a.log_totals + ((own.batch * a.heads + own.head) * a.queries + query) * (1 + HAS_BIAS);
  found[TOP] = log_total[0], found[EXPONENT] = -LOG2_E * log_total[HAS_BIAS];
  float total = 0;
  UNROLL for (int left = 0; left < VALUE_SIZE; left += 4 * VECTOR) {
    const int column = left + lane() % 4 * VECTOR;
    if (left + 4 * VECTOR > VALUE_SIZE && column >= VALUE_SIZE) continue;
    float results[VECTOR], gradients[VECTOR];
    load(results, y + column), load(gradients, dy + column);
    UNROLL for (int v = 0; v < VECTOR; ++v) total = fmaf(results[v], gradients[v], total);
  }
  found[EXPECTED] = total;
}

// Accumulates the gradient of a per-query bias. Rows of the batch that share these sums run in different launches.
INLINE void add_bias_gradient(const float (&dx)[ITEMS], const Walk& walk, char* scratch) {
  const Args& a = walk.a;
  if (walk.own.row(0) >= a.queries) return;
  const int matrix = (walk.own.batch - (a.bias.batch ? 0 : a.first_batch)) * a.heads + walk.own.head;
  float *sums = bias_sum(a, scratch, matrix, walk.own.row(0), walk.now().left + column_of(0)), totals[ITEMS / 4][4];
  UNROLL for (int i = 0; i < ITEMS; i += 4) load(totals[i / 4], sums + 32 * i);
  UNROLL for (int i = 0; i < ITEMS; ++i) totals[i / 4][i % 4] += dx[i];
  UNROLL for (int i = 0; i < ITEMS; i += 4) store(sums + 32 * i, totals[i / 4]);
}

KERNEL __launch_bounds__(BLOCK, RESIDENT_BLOCKS) attention_query_grad(const Args a, char* scratch) {
  const Share own = share_of_block(a);
  const int key_head = own.head / a.group;
  OwnTile queries(tile_memory()), dy(tile_memory() + OwnTile::BYTES);
  const Dropout dropout(a, own, scratch);
  const auto load = [&](Place at, int number) {
    const Stage stage(number);
    stage.first.load<KEY_SIZE>(a.k.from(own.batch, key_head, at.left));
    stage.second.load<VALUE_SIZE>(a.v.from(own.batch, key_head, at.left));
    dropout.load(stage.kept, at);
  };
  queries.load<KEY_SIZE>(a.q.from(own.batch, own.head, own.top));
  dy.load<VALUE_SIZE>(a.dy.from(own.batch, own.head, own.top));
  Walk walk(a, own, scratch);
  walk.load_first(load);
  float statistics[2][3];
  UNROLL for (int half = 0; half < 2; ++half) find_statistics(statistics[half], a, scratch, own, half);
  UNROLL for (int half = 0; half < 2; ++half) {
    statistics[half][EXPECTED] = row_sum(statistics[half][EXPECTED]);
    if (own.row(half) < padded_queries(a) && lane() % 4 == 0) UNROLL for (int s = 0; s < STATISTICS; ++s)
      statistics_of(a, scratch, own.batch, own.head)[s * padded_queries(a) + own.row(half)] = statistics[half][s];
  }
  walk.wait(), queries.keep(), dy.keep();

  float dq[WIDTH / 2] = {};
  for (; walk.reaches(walk.now()); walk.advance()) {
    const Stage stage(walk.stage);
    float x[ITEMS], dx[ITEMS], slopes[ITEMS];
    start_product(x, queries, stage.first), start_product(dx, dy, stage.second);
    walk.load_ahead(load);
    const uint32 visible = walk.visible(), kept = dropout.kept(walk.now(), stage.kept);
    finish<1>(x);
    make_scores(x, slopes, walk, visible);
    UNROLL for (int i = 0; i < ITEMS; ++i)
      x[i] = probability(a, x[i], statistics[half_of(i)][EXPONENT], statistics[half_of(i)][TOP]);
    finish(dx);
    UNROLL for (int i = 0; i < ITEMS; ++i)
      x[i] = score_gradient(a, x[i], if_kept(dx[i], kept, i), statistics[half_of(i)][EXPECTED]);
    if (SUMS_BIAS_GRADIENT) add_bias_gradient(x, walk, scratch);
    if (HAS_SOFT_CAP) UNROLL for (int i = 0; i < ITEMS; ++i) x[i] *= slopes[i];
    start_adding(dq, Rounded(x), stage.first), finish(dq);
  }
  queries.store<KEY_SIZE>(a.dq.from(own.batch, own.head, own.top), dq, {a.scale, a.scale});
}
