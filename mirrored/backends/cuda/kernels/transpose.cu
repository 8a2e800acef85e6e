// Transposes a stack of matrices from type In to type Out, through tiles so that both sides are coalesced.
// A thread moves V elements at a time, and V divides the rows, the columns and the other strides.

struct Axis { int64 size, x_stride, y_stride; };
// Each matrix has rows and columns in x, whose columns are adjacent, as the rows are in y. Two axes stack them.
struct Args { const In* x; Out* y; Axis rows, columns, outer, inner; };

constexpr int ACROSS = TILE / V, DOWN = BLOCK / ACROSS;  // a block's threads

KERNEL transpose(const Args a, char*) {
  __shared__ Wide<In> tile[TILE][TILE + 1];
  int64 matrix = blockIdx.x;
  const int64 left = peel(matrix, (a.columns.size + TILE - 1) / TILE) * (int64)TILE;
  const int64 top = peel(matrix, (a.rows.size + TILE - 1) / TILE) * (int64)TILE;
  const int inner = peel(matrix, a.inner.size);
  const In* x = a.x + matrix * a.outer.x_stride + inner * a.inner.x_stride + top * a.rows.x_stride + left;
  Out* y = a.y + matrix * a.outer.y_stride + inner * a.inner.y_stride + left * a.columns.y_stride + top;
  const int across = threadIdx.x % ACROSS * V, first = threadIdx.x / ACROSS;
  Pack<In, V> read[TILE / DOWN] = {};
  UNROLL for (int i = 0; i < TILE / DOWN; ++i) {
    const int down = first + i * DOWN;
    if (top + down < a.rows.size && left + across < a.columns.size)
      read[i] = fetch<V>(x + down * a.rows.x_stride + across);
  }
  UNROLL for (int i = 0; i < TILE / DOWN; ++i)
    UNROLL for (int v = 0; v < V; ++v) tile[first + i * DOWN][across + v] = widen(read[i].items[v]);
  __syncthreads();
  UNROLL for (int i = 0; i < TILE / DOWN; ++i) {
    const int down = first + i * DOWN;
    Pack<Out, V> turned;
    UNROLL for (int v = 0; v < V; ++v) turned.items[v] = narrow<Out>(tile[across + v][down]);
    if (left + down < a.columns.size && top + across < a.rows.size) put(y + down * a.columns.y_stride + across, turned);
  }
}
