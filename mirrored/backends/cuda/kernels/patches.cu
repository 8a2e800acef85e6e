// Unfolds NDHWC volumes of type T into one row for each position of a window: its patch, and then zeros.
// The window is DEEP by TALL by WIDE over CHANNELS channels. An image is a volume of one plane.
//
// A block has a run of positions along one row. It first copies what they cover into shared memory, as one line for
// each row of the window, since neighbouring values of a patch are far apart in the volume. In a line, windows start
// STEP pixels apart: they overlap as in the volume, or else each has its own copy.

struct Args { const T* x; T* rows; int64 run, runs; Axis depth, down, across; };  // a row has `runs` of `run`

constexpr int LINES = DEEP * TALL, LINE = WIDE * CHANNELS;

INLINE void stage(T* lines, int length, const Args& a, const T* volume, int plane, int row, int first) {
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < length; i += blockDim.x * blockDim.y) {
    const uint32 pixel = (uint32)i / CHANNELS;
    const int w = a.across.under(first + pixel / STEP, pixel % STEP);
    _Pragma("unroll 16") for (int line = 0; line < LINES; ++line) {
      const int d = a.depth.under(plane, line / TALL), h = a.down.under(row, line % TALL);
      const int at = ((d * (int)a.down.image + h) * (int)a.across.image + w) * CHANNELS + (uint32)i % CHANNELS;
      lines[line * length + i] = (d | h | w) >= 0 ? volume[at] : T{};
    }
  }
}

// Threads along x have V values of a row each, and those along y share the run.
KERNEL __launch_bounds__(1024) patches(const Args a, char*) {
  int64 n = blockIdx.x;
  const int first = peel(n, a.runs) * (int)a.run;
  const int count = min((int)a.run, (int)a.across.result - first), length = ((count - 1) * STEP + WIDE) * CHANNELS;
  T* rows = a.rows + ((n * a.across.result + first) * blockDim.x + threadIdx.x) * V;
  const int row = peel(n, a.down.result), plane = peel(n, a.depth.result);
  T* lines = (T*)dynamic_shared();
  stage(lines, length, a, a.x + n * a.depth.image * a.down.image * a.across.image * CHANNELS, plane, row, first);
  __syncthreads();
  for (int position = threadIdx.y; position < count; position += blockDim.y) {
    Pack<T, V> values = {};
    UNROLL for (int v = 0; v < V; ++v)
      if (const uint32 place = threadIdx.x * V + v; place < LINES * LINE)
        values.items[v] = lines[place / LINE * length + place % LINE + position * STEP * CHANNELS];
    put(rows + position * blockDim.x * V, values);
  }
}
