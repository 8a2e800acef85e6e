// What the attention kernels share: their arguments, the walk over tiles, and the way from products to weights.
//
// A block owns some queries of one head and walks over the keys, or with OWNS_KEYS the other way round. Either way, the
// rows of a tile of scores are its own. A word of "bits" has bit i for item i of a thread's part of that tile.

// (batch, time, heads, size), by its length in time and its strides.
struct Heads {
  T* data;
  alignas(8) int length, batch, time, head, element;
  INLINE T* at(int b, int h, int t) const { return data + (b * batch + h * head + t * time); }
  INLINE Rows from(int b, int h, int t) const { return {at(b, h, t), length - t, time, element}; }
};

// (batch, heads, queries, keys). A stride is 0 where it is broadcast.
template <class Element> struct Pairs {
  Element* data;
  alignas(8) int batch, head, query, key;
  INLINE int row_stride() const { return OWNS_KEYS ? key : query; }
  INLINE int column_stride() const { return OWNS_KEYS ? query : key; }
  INLINE Element* row(int b, int h, int r) const { return data + (b * batch + h * head + r * row_stride()); }
};

struct Args {
  Heads q, k, v, y, dy, dq, dk, dv;
  float* log_totals;
  uint16* reserve;
  const int64 *random_key, *matrices;  // the latter numbers the heads of the whole batch, on all replicas
  alignas(8) int first_batch, batches, heads, group, queries, keys, mask_batches, mask_heads, cached_heads;
  alignas(8) int reach;  // with WINDOWED, the greatest distance from a query to a key
  alignas(8) float scale, soft_cap, gain;
  alignas(8) uint32 last_dropped;  // of the values of a draw's upper word
  int64 survey_at, statistics_at, bias_sums_at, reserve_at;  // in the scratch memory
  Pairs<float> bias_gradient;
  Pairs<const Bias> bias;
  Pairs<const bool> masks[MASKS + !MASKS];

  INLINE int rows() const { return OWNS_KEYS ? keys : queries; }
  INLINE int columns() const { return OWNS_KEYS ? queries : keys; }

  // How far a visible column may lie behind its row, and ahead of it, where there is such a limit.
  INLINE int behind() const { return CAUSAL && OWNS_KEYS ? 0 : reach; }
  INLINE int ahead() const { return CAUSAL && !OWNS_KEYS ? 0 : reach; }
};

constexpr bool LIMITS_BEHIND = WINDOWED || (CAUSAL && OWNS_KEYS), LIMITS_AHEAD = WINDOWED || (CAUSAL && !OWNS_KEYS);
constexpr int ITEMS = STEP / 2;
constexpr uint32 ALL_BITS = ~0u >> (32 - ITEMS), FIRST_ROW_BITS = 0x33333333;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float BLIND = -1e30f;  // the log-total of a query that sees no key

INLINE int tiles_of(uint32 length, uint32 size) { return (length + size - 1) / size; }
template <class Element> INLINE Element* in_scratch(char* scratch, int64 at) {
  return (Element*)(scratch + COUNTER_BYTES + at);
}

INLINE float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// A block's share of the work. With OWNS_KEYS, its head is a key head.
struct Share {
  int batch, head, top;
  INLINE int row(int half) const { return top + row_of(half); }
};

// Blocks of one head start together, to share the L2 cache. Under a causal mask some have far more to do, so the long
// ones of as many heads as the cache holds start first, and the launch ends with short ones.
INLINE Share share_of_block(const Args& a) {
  const uint32 tiles = tiles_of(a.rows(), ROWS), heads = OWNS_KEYS ? a.heads / a.group : a.heads;
  const uint32 together = CAUSAL ? a.cached_heads : 1, first = blockIdx.x / (together * tiles) * together;
  const uint32 count = CAUSAL ? min(together, a.batches * heads - first) : 1, rest = blockIdx.x - first * tiles;
  const uint32 matrix = first + rest % count, tile = CAUSAL && !OWNS_KEYS ? tiles - 1 - rest / count : rest / count;
  return {int(a.first_batch + matrix / heads), int(matrix % heads), int(tile * ROWS)};
}

// Where a tile of scores lies: its query head and first column.
struct Place { int head, left; };

// Masks

INLINE uint32 bits_of_columns_before(int limit) {
  const uint32 own = min(max(limit - column_of(0), 0), 64);
  const uint64 last = 1ull << own / 8 * 4;
  return last - 1 | last * (own % 8 > 1 ? 15 : own % 8 * 5);
}

INLINE uint32 bits_of_mask(const Args& a, const Pairs<const bool>& mask, Share own, Place at) {
  const bool* rows[2];
  UNROLL for (int half = 0; half < 2; ++half)
    rows[half] = mask.row(own.batch, at.head, min(own.row(half), a.rows() - 1));
  if (!mask.column_stride()) return *rows[0] * FIRST_ROW_BITS | *rows[1] * ~FIRST_ROW_BITS;
  const auto bits_of_row = [&](const bool* row) {
    uint32 bits = 0;
    UNROLL for (int i = 0; i < ITEMS; ++i)
      if (!half_of(i)) bits |= (uint32)row[min(at.left + column_of(i), a.columns() - 1) * mask.column_stride()] << i;
    return bits;
  };
  const uint32 first = bits_of_row(rows[0]);
  return first | (mask.row_stride() ? bits_of_row(rows[1]) : first) << 2;
}

INLINE uint32 visible_bits(const Args& a, Share own, Place at) {
  uint32 bits = bits_of_columns_before(a.columns() - at.left) & ALL_BITS;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int diagonal = own.row(half) - at.left;
    const uint32 other_row = ~(FIRST_ROW_BITS << 2 * half);
    if (LIMITS_BEHIND) bits &= ~bits_of_columns_before(diagonal - a.behind()) | other_row;
    if (LIMITS_AHEAD) bits &= bits_of_columns_before(diagonal + a.ahead() + 1) | other_row;
  }
  UNROLL for (int m = 0; m < MASKS; ++m) bits &= bits_of_mask(a, a.masks[m], own, at);
  return bits;
}

enum Sight : uint8 { HIDDEN, PARTLY_VISIBLE, VISIBLE };

// Finds how much the masks hide of each tile, once for all the heads and rows of the batch that share them.
KERNEL attention_survey(const Args a, char* scratch) {
  int64 index = blockIdx.x;
  const int left = peel(index, tiles_of(a.columns(), STEP)) * STEP, top = peel(index, tiles_of(a.rows(), ROWS)) * ROWS;
  const int head = peel(index, a.mask_heads), batch = index, query = left + threadIdx.x % STEP;
  const uint32 bits = visible_bits(a, {batch, head, top}, {head, left});
  bool is_needed = bits;
  if (OWNS_KEYS && BLIND_LOOKS_EVERYWHERE)
    for (int q = query; q < min(left + STEP, a.queries); q += BLOCK)
      is_needed |= a.log_totals[((batch * a.heads + head) * a.queries + q) * (1 + HAS_BIAS)] == BLIND;
  const Sight sight = !__syncthreads_or(bits != ALL_BITS) ? VISIBLE
                      : __syncthreads_or(is_needed)       ? PARTLY_VISIBLE
                                                          : HIDDEN;
  if (!threadIdx.x) in_scratch<Sight>(scratch, a.survey_at)[blockIdx.x] = sight;
}

// A block's loop over the tiles that are not masked out. While one is in use, the next are loaded into the other
// STAGES.
struct Walk {
  const Args& a;
  const Share own;
  const Sight* survey;
  int first_left, end_left, end_head, stage = 0;
  Place places[STAGES];

  INLINE Walk(const Args& a, Share own, char* scratch)
      : a(a), own(own), survey(in_scratch<Sight>(scratch, a.survey_at)) {
    const int heads = OWNS_KEYS ? a.group : 1;
    const bool skips = !(OWNS_KEYS && BLIND_LOOKS_EVERYWHERE);
    first_left = LIMITS_BEHIND && skips ? max(own.top - a.behind(), 0) / STEP * STEP : 0;
    end_left = LIMITS_AHEAD && skips ? min(own.top + ROWS + a.ahead(), a.columns()) : a.columns();
    end_head = (own.head + 1) * heads;
    places[0] = after({first_left < end_left ? own.head * heads : end_head, first_left - STEP});
    UNROLL for (int i = 1; i < STAGES; ++i) places[i] = after(places[i - 1]);
  }

  INLINE Place now() const { return places[0]; }
  INLINE bool reaches(Place at) const { return at.head < end_head; }

  // These two call `load(place, stage)`: before the walk, and then at each tile.
  template <class Load> INLINE void load_first(Load load) const {
    UNROLL for (int i = 0; i < STAGES - 1; ++i) {
      if (i) commit_copies();
      if (reaches(places[i])) load(places[i], i);
    }
  }

  template <class Load> INLINE void load_ahead(Load load) const {
    if (reaches(places[STAGES - 1])) load(places[STAGES - 1], stage ? stage - 1 : STAGES - 1);
  }

  INLINE void wait() const { wait_for_tiles<STAGES - 2>(); }

  INLINE void advance() {
    wait(), stage = stage + 1 < STAGES ? stage + 1 : 0;
    UNROLL for (int i = 0; i < STAGES; ++i) places[i] = i + 1 < STAGES ? places[i + 1] : after(places[i]);
  }

  INLINE Place after(Place at) const {
    do at = at.left + STEP < end_left ? Place{at.head, at.left + STEP} : Place{at.head + 1, first_left};
    while (MASKS && reaches(at) && surveyed(at) == HIDDEN);
    return at;
  }

  INLINE Sight surveyed(Place at) const {
    const int matrix = (a.mask_batches > 1 ? own.batch : 0) * a.mask_heads + (a.mask_heads > 1 ? at.head : 0);
    return survey[(matrix * tiles_of(a.rows(), ROWS) + own.top / ROWS) * tiles_of(a.columns(), STEP) + at.left / STEP];
  }

  INLINE bool hides_some() const {
    if (MASKS) return surveyed(now()) != VISIBLE;
    const int left = now().left;
    const bool lags = own.top + ROWS - 1 - left > a.behind(), leads = left + STEP - 1 - own.top > a.ahead();
    return left + STEP > a.columns() || (LIMITS_BEHIND && lags) || (LIMITS_AHEAD && leads);
  }

  INLINE uint32 visible() const { return hides_some() ? visible_bits(a, own, now()) : ALL_BITS; }
};

// Scores

// Unless SCALES_FIRST, scores stay as they were multiplied, and the scale goes into the exponent at no cost.
INLINE float unit_of_scores(const Args& a) { return SCALES_FIRST ? 1 : a.scale; }

// `slopes` become the derivatives of the soft cap, if there is one.
INLINE void make_scores(float (&x)[ITEMS], float (&slopes)[ITEMS], const Walk& walk, uint32 visible) {
  const Args& a = walk.a;
  if (SCALES_FIRST) UNROLL for (int i = 0; i < ITEMS; ++i) {
    const float squeezed = HAS_SOFT_CAP ? tanhf(x[i] * (a.scale / a.soft_cap)) : 0;
    x[i] = HAS_SOFT_CAP ? squeezed * a.soft_cap : x[i] * a.scale, slopes[i] = 1 - squeezed * squeezed;
  }
  if (HAS_BIAS) UNROLL for (int i = 0; i < ITEMS; ++i) {
    const Bias* row = a.bias.row(walk.own.batch, walk.now().head, min(walk.own.row(half_of(i)), a.rows() - 1));
    x[i] += (float)widen(row[min(walk.now().left + column_of(i), a.columns() - 1) * a.bias.column_stride()]);
  }
  if (walk.hides_some()) UNROLL for (int i = 0; i < ITEMS; ++i) x[i] = visible >> i & 1 ? x[i] : -infinity();
}
