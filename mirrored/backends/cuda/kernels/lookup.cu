// Row lookups in a stack of tables of type T, and their gradient.

struct Args {
  const T* from;
  const int32* indices;
  void* to;
  int64 tables, size, lookups, width;  // tables are (size, width), and each gives (lookups, width)
  int64 indices_stride;                // 0 if the tables share their indices
};

// Where in the tables element `i` of the rows belongs, counting in units of N elements.
template <int N> INLINE int64 place(const Args& a, int64 i) {
  const int column = peel(i, a.width / N), lookup = peel(i, a.lookups);
  return (i * a.size + clip(a.indices[i * a.indices_stride + lookup], a.size)) * (a.width / N) + column;
}

KERNEL gather(const Args a, char*) {
  const int64 i = thread_index();
  if (i < a.tables * a.lookups * a.width / V) ((Pack<T, V>*)a.to)[i] = ((const Pack<T, V>*)a.from)[place<V>(a, i)];
}

// The gradient adds rows in whatever order they come. It still repeats bit for bit, because it adds them as
// 64-bit integers, scaled so that the largest possible sum just fits.

struct Sums { uint64 peak, padding[31], values[1]; };  // starts as zeros; the peak is a double's bits
INLINE Sums* sums(char* scratch) { return (Sums*)(scratch + COUNTER_BYTES); }

INLINE int exponent(const Args& a, double peak) {
  return IS_FLOAT && peak > 0 ? min(61 - (64 - __clzll(a.lookups)) - ilogb(peak), 1000) : 0;
}

KERNEL scatter_peak(const Args a, char* scratch) {
  uint64 peak = 0;  // as bits, magnitudes sort in order, with NaN above infinity
  for (int64 i = thread_index(); i < a.tables * a.lookups * a.width / V; i += (int64)gridDim.x * blockDim.x) {
    Wide<T> x[V];
    load(x, a.from + i * V);
    UNROLL for (int v = 0; v < V; ++v) peak = max(peak, (uint64)__double_as_longlong(x[v]) << 1 >> 1);
  }
  for (int gap = 16; gap; gap /= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, gap));
  if (threadIdx.x % 32 == 0) atomicMax(&sums(scratch)->peak, peak);
}

KERNEL scatter_add(const Args a, char* scratch) {
  const double peak = __longlong_as_double(sums(scratch)->peak), scale = ldexp(1.0, exponent(a, peak));
  if (!isfinite(peak)) return;
  for (int64 i = thread_index(); i < a.tables * a.lookups * a.width; i += (int64)gridDim.x * blockDim.x) {
    const Wide<T> x = widen(a.from[i]);
    if (x) atomicAdd(sums(scratch)->values + place<1>(a, i), (uint64)(IS_FLOAT ? __double2ll_rn(x * scale) : (int64)x));
  }
}

// One row that is not finite spoils the scale, and with it the whole result.
KERNEL scatter_finish(const Args a, char* scratch) {
  const double peak = __longlong_as_double(sums(scratch)->peak);
  const double scale = isfinite(peak) ? ldexp(1.0, -exponent(a, peak)) : peak - peak;
  for (int64 i = thread_index(); i < a.tables * a.size * a.width; i += (int64)gridDim.x * blockDim.x) {
    const int64 sum = sums(scratch)->values[i];
    ((Total*)a.to)[i] = IS_FLOAT ? (Total)(sum * scale) : (Total)sum;
  }
}
