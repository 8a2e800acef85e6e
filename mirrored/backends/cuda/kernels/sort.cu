// The indices that sort each row of a matrix of type T, or the first `count` of them. Ties keep their order.
//
// Blocks sort runs of up to CHUNK items in shared memory. The runs of a longer row go to scratch memory, where each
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
  INLINE bool operator<(const Item& other) const { return key != other.key ? key < other.key : index < other.index; }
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

// A bitonic network. The length is a power of two, so a block has whole runs, perhaps those of several rows.
KERNEL __launch_bounds__(THREADS) sort_runs(const Args a, char* scratch) {
  __shared__ Item items[CHUNK];
  const int length = a.length;
  for (int i = threadIdx.x; i < CHUNK; i += THREADS) {
    int64 row = (int64)blockIdx.x * CHUNK + i;
    const int index = peel(row, a.runs * length);
    Item item = padding();
    if (row < a.rows && index < a.size) {
      const Key key = key_of(widen(a.values[row * a.size + index]));
      item = {a.descending ? ~key : key, (uint32)index};
    }
    items[i] = item;
  }
  for (int merged = 2; merged <= length; merged *= 2)
    for (int gap = merged / 2; gap; gap /= 2) {
      __syncthreads();
      UNROLL for (int u = 0; u < CHUNK / 2 / THREADS; ++u) {
        const int pair = u * THREADS + threadIdx.x, low = 2 * pair - (pair & (gap - 1));
        const int high = low ^ (2 * gap == merged ? merged - 1 : gap);  // a merge starts by folding its halves
        const Item first = items[low], second = items[high];
        if (second < first) items[low] = second, items[high] = first;
      }
    }
  __syncthreads();
  for (int i = threadIdx.x; i < CHUNK; i += THREADS) {
    int64 row = (int64)blockIdx.x * CHUNK + i;
    const int place = peel(row, length), run = peel(row, a.runs);
    keep(a, scratch, items[i], row, run, a.runs, place, length);
  }
}

// Each item finds its place by a binary search of the other run. A last run with no partner is merged with padding.
KERNEL __launch_bounds__(THREADS) merge_runs(const Args a, char* scratch) {
  const int64 pairs = (a.runs + 1) / 2;
  int64 row = thread_index();
  const int place = peel(row, a.length), run = peel(row, 2 * pairs);
  if (row >= a.rows) return;
  const Item* runs = items_in(scratch) + a.from + row * a.runs * a.length;
  const Item item = run < a.runs ? runs[run * a.length + place] : padding();
  int ahead = 0;
  for (int end = (run ^ 1) < a.runs ? a.length : 0; ahead < end;) {
    const int middle = ahead + (end - ahead) / 2;
    const Item rival = runs[(run ^ 1) * a.length + middle];
    if (run % 2 ? !(item < rival) : rival < item) ahead = middle + 1;  // padding ties, and the first run's goes first
    else end = middle;
  }
  keep(a, scratch, item, row, run / 2, pairs, (int64)place + ahead, 2 * a.length);
}
