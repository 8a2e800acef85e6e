// A plain matrix product of type T, for the rare problem that cuBLAS has no kernel for. One thread for each result.

struct Args {
  const T *left, *right;
  const Out* bias;  // or null
  Out* to;
  int64 stack, rows, columns, inner;
  int64 flip_left, flip_right, relu;
};

KERNEL matmul(const Args a, char*) {
  int64 n = thread_index();
  const int64 column = peel(n, a.columns), row = peel(n, a.rows);
  if (n >= a.stack) return;
  const T* x = a.left + n * a.rows * a.inner + (a.flip_left ? row : row * a.inner);
  const T* y = a.right + n * a.inner * a.columns + (a.flip_right ? column * a.inner : column);
  const int64 x_step = a.flip_left ? a.rows : 1, y_step = a.flip_right ? 1 : a.columns;
  Wide<T> sum = 0;
  for (int64 k = 0; k < a.inner; ++k) sum = fma(widen(x[k * x_step]), widen(y[k * y_step]), sum);
  if (a.bias) sum += widen(a.bias[column]);
  if (a.relu && sum < 0) sum = 0;
  a.to[thread_index()] = narrow<Out>(sum);
}
