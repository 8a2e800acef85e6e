// The gradient of a lookup: sums of rows of type T, by the index that each has into its table.
//
// A row that is alone with its index is copied. The others are added in whatever order they come. That still repeats
// bit for bit, because they are added as 64-bit integers, scaled so that the largest possible sum just fits.

struct Args {
  const T* rows;
  const int32* indices;
  Total* to;
  int32* row_map;                      // only for a sparse result
  int64 tables, size, lookups, width;  // tables are (size, width), and each gets (lookups, width)
  int64 indices_stride;                // 0 if the tables share their indices
};

// For one row of a table: the last lookup that names it, counted from 1, and whether others do too.
struct alignas(8) Entry { int32 last, is_shared; };

// The scratch memory holds the largest magnitude to add (a double's bits) and the entries, which start as zeros,
// and then the sums. Each thread takes V elements of a row.
struct Scatter {
  const Args& a;
  uint64* peak;

  INLINE Scatter(const Args& a, char* scratch) : a(a), peak((uint64*)(scratch + COUNTER_BYTES)) {}
  INLINE int64 vectors() const { return a.width / V; }
  INLINE int index(int64 table, int lookup) const { return clip(a.indices[table * a.indices_stride + lookup], a.size); }
  INLINE Entry& entry(int64 table, int index) const { return ((Entry*)(peak + 1))[table * a.size + index]; }
  INLINE void read(Wide<T> (&x)[V], int64 table, int lookup, int vector) const {
    load(x, a.rows + (table * a.lookups + lookup) * a.width + vector * V);
  }

  // There are as many rows of sums as the table has, or as there are lookups. Neighbouring threads' are side by side.
  INLINE int64& sum(int64 table, int index, Entry entry, int vector, int v) const {
    const int64 row = a.size <= a.lookups ? table * a.size + index : table * a.lookups + entry.last - 1;
    return ((int64*)(peak + 1))[a.tables * a.size + row * a.width + v * vectors() + vector];
  }
  INLINE double scale() const {  // one value that is not finite spoils every sum
    const double top = __longlong_as_double(*peak);
    if (!IS_FLOAT || top == 0) return 1;
    return isfinite(top) ? ldexp(1.0, min(61 - (64 - __clzll(a.lookups)) - ilogb(top), 1000)) : top - top;
  }
  static INLINE int64 fixed(Wide<T> x, double scale) { return IS_FLOAT ? __double2ll_rn(x * scale) : (int64)x; }

  template <class Visit> INLINE void each_shared(Visit visit) const {
    for (int64 i = thread_index(); i < a.tables * a.lookups * vectors(); i += (int64)gridDim.x * blockDim.x) {
      int64 table = i;
      const int vector = peel(table, vectors()), lookup = peel(table, a.lookups), at = index(table, lookup);
      const Entry found = entry(table, at);
      if (!found.is_shared) continue;
      Wide<T> x[V];
      read(x, table, lookup, vector);
      UNROLL for (int v = 0; v < V; ++v) visit(x[v], sum(table, at, found, vector, v), found.last == lookup + 1);
    }
  }

  // The last lookup's own row is not in the sums yet.
  INLINE void write(int64 place, int64 table, int index, Entry found, int vector) const {
    Wide<T> x[V] = {};
    Total y[V];
    if (found.last) read(x, table, found.last - 1, vector);
    UNROLL for (int v = 0; v < V; ++v) y[v] = x[v];
    if (found.is_shared) {
      const double up = scale(), down = 1 / up;
      UNROLL for (int v = 0; v < V; ++v) {
        const int64 total = sum(table, index, found, vector, v) + fixed(x[v], up);
        y[v] = IS_FLOAT ? (Total)(total * down) : (Total)total;
      }
    }
    store(a.to + place * V, y);
  }
};

// Backwards, so that most lookups of a common index find nothing left to write.
KERNEL scatter_mark(const Args a, char* scratch) {
  const Scatter s(a, scratch);
  int64 table = a.tables * a.lookups - 1 - thread_index();
  if (table < 0) return;
  const int lookup = peel(table, a.lookups);
  Entry& entry = s.entry(table, s.index(table, lookup));
  if (entry.last > lookup + 1 || atomicMax(&entry.last, lookup + 1)) entry.is_shared = 1;
}

KERNEL scatter_prepare(const Args a, char* scratch) {
  const Scatter s(a, scratch);
  uint64 peak = 0;  // as bits, magnitudes sort in order, with NaN above infinity
  s.each_shared([&](Wide<T> x, int64& sum, bool is_last) {
    peak = max(peak, (uint64)__double_as_longlong(x) << 1 >> 1);
    if (is_last) sum = 0;
  });
  for (int gap = 16; gap; gap /= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, gap));
  if (threadIdx.x % 32 == 0 && peak > *s.peak) atomicMax(s.peak, peak);
}

KERNEL scatter_add(const Args a, char* scratch) {
  const Scatter s(a, scratch);
  const double scale = s.scale();
  s.each_shared([&](Wide<T> x, int64& sum, bool is_last) {
    if (x && !is_last) atomicAdd((uint64*)&sum, (uint64)Scatter::fixed(x, scale));
  });
}

KERNEL scatter_to_table(const Args a, char* scratch) {
  const Scatter s(a, scratch);
  int64 table = thread_index();
  const int vector = peel(table, s.vectors()), index = peel(table, a.size);
  if (table < a.tables) s.write(thread_index(), table, index, s.entry(table, index), vector);
}

// For one table. Each sum goes in the row of its last lookup, counted from 1, and all other rows are zeros.
KERNEL scatter_to_rows(const Args a, char* scratch) {
  const Scatter s(a, scratch);
  int64 row = thread_index();
  if (row < a.size) a.row_map[row] = s.entry(0, row).last;
  const int vector = peel(row, s.vectors());
  if (row > a.lookups) return;
  const int index = row ? s.index(0, row - 1) : 0;
  const Entry found = s.entry(0, index);
  s.write(thread_index(), 0, index, row && found.last == row ? found : Entry{}, vector);
}
