// Transposes a stack of matrices from type In to type Out, through tiles so that both sides are coalesced.

struct Args { const In* x; Out* y; int64 rows, columns; };  // of each matrix in x

KERNEL transpose(const Args a, char*) {
  __shared__ Wide<In> tile[32][33];
  int64 matrix = blockIdx.x;
  const int64 left = peel(matrix, (a.columns + 31) / 32) * 32ll, top = peel(matrix, (a.rows + 31) / 32) * 32ll;
  const In* x = a.x + matrix * a.rows * a.columns;
  Out* y = a.y + matrix * a.rows * a.columns;
  UNROLL for (int i = 0; i < 32; i += 8) {
    const int64 row = top + threadIdx.y + i, column = left + threadIdx.x;
    if (row < a.rows && column < a.columns) tile[threadIdx.y + i][threadIdx.x] = widen(x[row * a.columns + column]);
  }
  __syncthreads();
  UNROLL for (int i = 0; i < 32; i += 8) {
    const int64 row = top + threadIdx.x, column = left + threadIdx.y + i;
    if (row < a.rows && column < a.columns) y[column * a.rows + row] = narrow<Out>(tile[threadIdx.x][threadIdx.y + i]);
  }
}
