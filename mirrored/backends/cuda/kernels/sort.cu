// The indices that sort each row of a matrix of type T, or the first `count` of them. Ties keep their order.
//
// Blocks sort runs of up to CHUNK items. The runs of a longer row go to scratch memory, where each
// further launch merges them in pairs. No run keeps more than `count` items, so a top k soon has little left to merge.

struct Args {
  const T* values;
  int32* indices;
  int64 rows, size, count, descending;
  int64 runs, length;  // that this launch sorts or merges, in each row
  int64 from, to;      // where in the scratch memory it reads and writes runs, counted in items
};

// Keys are unsigned integers in the order of the values, so that one comparison serves every type.
struct alignas(2 * sizeof(Key)) Item {
  Key key;
  uint32 index;
  INLINE bool operator<(const Item& other) const {
    if constexpr (sizeof(Key) == 4) return ((uint64)key << 32 | index) < ((uint64)other.key << 32 | other.index);
    else return key != other.key ? key < other.key : index < other.index;
  }
};

constexpr Key GREATEST = ~Key(0), SIGN = GREATEST / 2 + 1;

INLINE Key float_key(Key bits) { return bits & SIGN ? ~bits : bits | SIGN; }
template <class Integer> INLINE Key key_of(Integer x) { return Integer(-1) < Integer(0) ? (Key)x ^ SIGN : (Key)x; }
INLINE Key key_of(float x) { return x != x ? GREATEST : float_key(x == 0 ? 0 : __float_as_uint(x)); }
INLINE Key key_of(double x) { return x != x ? GREATEST : float_key(x == 0 ? 0 : __double_as_longlong(x)); }

INLINE Item padding() { return {GREATEST, ~0u}; }  // sorts after all others
INLINE Item* items_in(char* scratch) { return (Item*)(scratch + COUNTER_BYTES); }

// Keeps an item that is at `place` in one of a row's sorted runs. A row's only run is the result.
INLINE void keep(const Args& a, char* scratch, Item item, int64 row, int run, int64 runs, int64 place, int64 length) {
  if (row >= a.rows || place >= min(length, a.count)) return;
  if (runs == 1) a.indices[row * a.count + place] = item.index;
  else items_in(scratch)[a.to + (row * runs + run) * min(length, a.count) + place] = item;
}

constexpr int OWN = CHUNK / THREADS;  // consecutive items, which a thread keeps in its registers

// One layer of the network: each item meets the one whose place differs by the bits of `mask`, and the less goes first.
template <int mask> INLINE void order_own(Item (&items)[OWN]) {
  UNROLL for (int i = 0; i < OWN; ++i)
    if (const Item first = items[i], second = items[i ^ mask]; i < (i ^ mask) && second < first)
      items[i] = second, items[i ^ mask] = first;
}

// The same with the thread whose number differs by `mask`. If `folds`, its items are met in reverse.
template <bool folds> INLINE void order_with_other(Item (&items)[OWN], Item* shared, int mask) {
  const int other = threadIdx.x ^ mask;
  Item theirs[OWN];
  if (mask < 32) {
    UNROLL for (int i = 0; i < OWN; ++i)
      theirs[i] = {__shfl_xor_sync(~0u, items[i].key, mask), __shfl_xor_sync(~0u, items[i].index, mask)};
  } else {
    __syncthreads();
    UNROLL for (int i = 0; i < OWN; ++i) shared[i * THREADS + threadIdx.x] = items[i];
    __syncthreads();
    UNROLL for (int i = 0; i < OWN; ++i) theirs[i] = shared[i * THREADS + other];
  }
  UNROLL for (int i = 0; i < OWN; ++i)
    if (const Item rival = theirs[folds ? OWN - 1 - i : i]; (rival < items[i]) == (threadIdx.x < other)) items[i] = rival;
}

// A bitonic network, whose merges each start by folding their halves. Most of its layers stay within a thread or a warp.
INLINE void sort_in_block(Item (&items)[OWN], Item* shared, int length) {
  static_assert(OWN == 8, "the layers within a thread are written out");
  if (length >= 2) order_own<1>(items);
  if (length >= 4) order_own<3>(items), order_own<1>(items);
  if (length >= 8) order_own<7>(items), order_own<2>(items), order_own<1>(items);
  for (int threads = 2; threads * OWN <= length; threads *= 2) {
    order_with_other<true>(items, shared, threads - 1);
    for (int gap = threads / 4; gap; gap /= 2) order_with_other<false>(items, shared, gap);
    order_own<4>(items), order_own<2>(items), order_own<1>(items);
  }
}

// The length is a power of two, so a block has whole runs, perhaps those of several rows.
KERNEL __launch_bounds__(THREADS) sort_runs(const Args a, char* scratch) {
  __shared__ Item shared[CHUNK];
  const int length = a.length;
  for (int i = threadIdx.x; i < CHUNK; i += THREADS) {
    int64 row = (int64)blockIdx.x * CHUNK + i;
    const int index = peel(row, a.runs * length);
    Item item = padding();
    if (row < a.rows && index < a.size) {
      const Key key = key_of(widen(a.values[row * a.size + index]));
      item = {a.descending ? ~key : key, (uint32)index};
    }
    shared[i] = item;
  }
  __syncthreads();
  Item items[OWN];
  UNROLL for (int i = 0; i < OWN; ++i) items[i] = shared[threadIdx.x * OWN + i];
  sort_in_block(items, shared, length);
  __syncthreads();
  UNROLL for (int i = 0; i < OWN; ++i) shared[threadIdx.x * OWN + i] = items[i];
  __syncthreads();
  for (int i = threadIdx.x; i < CHUNK; i += THREADS) {
    if ((i & (length - 1)) >= a.count) continue;  // which spares a top k nearly all the divisions
    int64 row = (int64)blockIdx.x * CHUNK + i;
    const int place = peel(row, length), run = peel(row, a.runs);
    keep(a, scratch, shared[i], row, run, a.runs, place, length);
  }
}

// OWN consecutive items of the run that a pair of runs is merged into. A last run with no partner is merged with padding.
struct Piece {
  int64 row, start;
  int pair;

  INLINE Piece(const Args& a, int64 number) : row(number) {
    start = (int64)peel(row, (min(2 * a.length, a.count) + OWN - 1) / OWN) * OWN;
    pair = peel(row, (a.runs + 1) / 2);
  }

  // A binary search finds how many of the items before this piece come from the first run (the "merge path").
  INLINE void merge(const Args& a, const Item* items, Item* merged) const {
    const Item* runs = items + (row * a.runs + 2 * pair) * a.length;
    const int lengths[2] = {(int)a.length, 2 * pair + 1 < a.runs ? (int)a.length : 0};
    const auto item = [&](bool run, int64 at) { return at < lengths[run] ? runs[run * a.length + at] : padding(); };
    int taken = max(start - a.length, 0ll);
    for (int end = min(start, a.length); taken < end;) {
      const int middle = taken + (end - taken) / 2;
      if (item(1, start - 1 - middle) < item(0, middle)) end = middle;
      else taken = middle + 1;
    }
    Item first = item(0, taken), second = item(1, start - taken);
    UNROLL for (int i = 0; i < OWN; ++i)
      if (second < first) merged[i] = second, second = item(1, start + i + 1 - taken);
      else merged[i] = first, first = item(0, ++taken);
  }
};

// Each thread merges a piece into shared memory, from where neighbouring threads write neighbouring items.
KERNEL __launch_bounds__(THREADS) merge_runs(const Args a, char* scratch) {
  __shared__ Item shared[THREADS][OWN + 1];  // the spare column avoids bank conflicts
  const Piece own(a, thread_index());
  if (own.row < a.rows) own.merge(a, items_in(scratch) + a.from, shared[threadIdx.x]);
  if (a.count <= OWN) {  // the piece is the whole run, and too short to be worth sharing out
    for (int i = 0; i < a.count; ++i)
      keep(a, scratch, shared[threadIdx.x][i], own.row, own.pair, (a.runs + 1) / 2, i, 2 * a.length);
    return;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < CHUNK; i += THREADS) {
    const Piece piece(a, (int64)blockIdx.x * THREADS + i / OWN);
    keep(a, scratch, shared[i / OWN][i % OWN], piece.row, piece.pair, (a.runs + 1) / 2, piece.start + i % OWN, 2 * a.length);
  }
}
