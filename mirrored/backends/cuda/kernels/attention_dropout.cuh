// Which of attention's weights dropout keeps: those where `uniform(key, index)` reaches the rate.
//
// Drawing takes as long as the rest of a kernel, so one that RECORDS leaves its bits in a buffer (the reserve), for one
// that
// REPLAYS. A head's reserve is (keys / 32, queries / 16, lanes) words of 16 bits, with both lengths padded.

struct Dropout {
  static constexpr uint64 GAMMA = 0x9E3779B97F4A7C15ull;
  static constexpr int QUERIES = OWNS_KEYS ? STEP : ROWS, KEYS = OWNS_KEYS ? ROWS : STEP;  // of a tile
  static constexpr int STAGE_BYTES = REPLAYS ? QUERIES * KEYS / 8 : 0;

  const Args& a;
  const Share own;
  const int first_head;
  uint16* reserve;
  uint64 origin;  // the generator's state for this thread's first item, were its tile the first

  INLINE Dropout(const Args& a, Share own, char* scratch)
      : a(a), own(own), first_head(OWNS_KEYS ? own.head * a.group : own.head) {
    reserve = RESERVE_IS_SCRATCH ? in_scratch<uint16>(scratch, a.reserve_at) : a.reserve;
    if (!HAS_DROPOUT || REPLAYS) return;
    origin = mix(*a.random_key) + a.matrices[own.batch * a.heads + first_head] * head_step();
    origin += own.row(0) * down() + column_of(0) * across();
  }

  // Starts to load what `kept` will need of a tile into its stage.
  INLINE void load(uint16* stage, Place at) const {
    if (!REPLAYS || threadIdx.x >= STAGE_BYTES / 16) return;
    const uint16* from = reserved(at, threadIdx.x / (QUERIES / 4)) + threadIdx.x % (QUERIES / 4) * 8;
    copy_async(stage + 8 * threadIdx.x, from, true);
  }

  INLINE uint32 kept(Place at, const uint16* stage = nullptr) const {
    const uint32 bits = !HAS_DROPOUT ? 0 : !REPLAYS ? drawn(at) : OWNS_KEYS ? transposed(stage) : replayed(stage);
    if (RECORDS)
      UNROLL for (int group = 0; group < KEYS / 32; ++group) reserved(at, group)[threadIdx.x] = bits >> 16 * group;
    return bits;
  }

 private:
  // The generator's steps from one row, column or head to the next.
  INLINE uint64 down() const { return OWNS_KEYS ? GAMMA : GAMMA * a.keys; }
  INLINE uint64 across() const { return OWNS_KEYS ? GAMMA * a.keys : GAMMA; }
  INLINE uint64 head_step() const { return GAMMA * a.queries * a.keys; }

  // The last step of `mix` is left out, since it changes none of the bits that count. The comparison is an addition,
  // whose carry enters the bits as they are doubled.
  INLINE uint32 with_draw(uint32 bits, uint64 z) const {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ z >> 27) * 0x94D049BB133111EBull;
    const uint64 upper = (uint64)bits << 32;
    return ((upper | z >> 32) + (upper | ~a.last_dropped)) >> 32;
  }

  INLINE uint32 drawn(Place at) const {
    uint64 state = origin + (at.left + STEP - 8) * across() + (OWNS_KEYS ? (at.head - first_head) * head_step() : 0);
    uint32 bits = 0;
    UNROLL for (int group = ITEMS / 4; group--; state -= 8 * across())
      UNROLL for (int i = 4; i--;) bits = with_draw(bits, state + i % 2 * across() + half_of(i) * 8 * down());
    return bits;
  }

  // The words of a tile's queries, for one group of 32 of its keys.
  INLINE uint16* reserved(Place at, int group) const {
    const uint32 query = OWNS_KEYS ? at.left : own.top, key = OWNS_KEYS ? own.top : at.left;
    const int64 matrix = (RESERVE_IS_SCRATCH ? own.batch - a.first_batch : own.batch) * a.heads + at.head;
    const int key_groups = tiles_of(a.keys, RESERVE_PADDING) * (RESERVE_PADDING / 32);
    const int query_groups = tiles_of(a.queries, RESERVE_PADDING) * (RESERVE_PADDING / 16);
    return reserve + ((matrix * key_groups + key / 32 + group) * query_groups + query / 16) * 32;
  }

  static INLINE uint32 replayed(const uint16* words) {
    uint32 bits = 0;
    UNROLL for (int group = 0; group < KEYS / 32; ++group)
      bits |= (uint32)words[group * 2 * QUERIES + threadIdx.x] << 16 * group;
    return bits;
  }

  // Where rows are keys, each of several lanes' words has four of this thread's bits. The middle two change places.
  static INLINE uint32 transposed(const uint16* words) {
    const uint32 key = row_of(0);
    words += key / 32 * 2 * QUERIES + lane() % 4 * 8 + key % 8 / 2;
    uint32 bits = 0;
    UNROLL for (int i = 0; i < QUERIES / 8; ++i)
      bits |= (words[i / 2 * 32 + i % 2 * 4] >> (key % 32 / 8 * 4 + key % 2) & 0x55u) << (i / 2 * 8 + i % 2);
    return bits & 0xC3C3C3C3 | (bits & 0x0C0C0C0C) << 2 | (bits & 0x30303030) >> 2;
  }
};

INLINE float if_kept(float x, uint32 kept, int i) { return !HAS_DROPOUT || kept >> i & 1 ? x : 0; }
