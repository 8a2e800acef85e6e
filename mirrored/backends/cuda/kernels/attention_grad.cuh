// What the two kernels for attention's gradients share. The first owns queries and the second keys. Each computes the
// weights again, so that every sum has one owner and one order.

// What a query's weights and their gradient need. The first kernel leaves a row of each for the second.
enum Statistic { EXPONENT, EXPECTED, TOP, STATISTICS = 2 + HAS_BIAS };

INLINE int padded_queries(const Args& a) { return tiles_of(a.queries, 16) * 16; }

INLINE float* statistics_of(const Args& a, char* scratch, int batch, int head) {
  return in_scratch<float>(scratch, a.statistics_at) + (int64)(batch * a.heads + head) * STATISTICS * padded_queries(a);
}

// Where the gradient of a bias is added up. If it differs between queries, the sums lie in the order of the fragments.
INLINE float* bias_sum(const Args& a, char* scratch, int64 matrix, uint32 query, uint32 key) {
  float* const sums = in_scratch<float>(scratch, a.bias_sums_at);
  if (!a.bias.query) return sums + matrix * a.keys + key;
  const int64 fragment = (matrix * tiles_of(a.queries, 16) + query / 16) * (tiles_of(a.keys, 64) * 8) + key / 8;
  return sums + fragment * 128 + (query % 8 * 4 + key % 8 / 2) * 4 + query % 16 / 8 * 2 + key % 2;
}

INLINE float probability(const Args& a, float score, float exponent, float top) {
  return exp2_fast(fmaf(HAS_BIAS ? score - top : score, unit_of_scores(a) * LOG2_E, exponent));
}

// From the gradient of a weight after dropout. `expected` is that gradient's mean under the row's weights.
INLINE float score_gradient(const Args& a, float probability, float gradient, float expected) {
  return probability * (HAS_DROPOUT ? fmaf(gradient, a.gain, -expected) : gradient - expected);
}

// What is loaded for each tile of scores: keys and values, or else queries, their results' gradients and statistics.
struct Stage {
  Tile<STEP> first, second;
  float* statistics;
  uint16* kept;

  INLINE explicit Stage(int number) {
    constexpr int TILE = Tile<STEP>::BYTES, STATISTICS_BYTES = OWNS_KEYS * STATISTICS * STEP * 4;
    char* tiles = tile_memory() + 2 * OwnTile::BYTES;
    char* rest = tiles + 2 * STAGES * TILE + number * (STATISTICS_BYTES + Dropout::STAGE_BYTES);
    first = {tiles + 2 * number * TILE}, second = {first.bytes + TILE};
    statistics = (float*)rest, kept = (uint16*)(rest + STATISTICS_BYTES);
  }
};
