// Plain convolutions of type T, for the rare problem that cuDNN has no deterministic kernel for.
// Images are NHWC, and filters (out, height, width, in).

struct Args {
  const T *first, *second;  // the primitive's operands
  T* to;
  int64 batch, groups, ins, outs;  // channels a group
  Axis rows, columns;

  INLINE int64 image(int64 n, int h, int w, int group) const {
    return (((n * rows.image + h) * columns.image + w) * groups + group) * ins;
  }
  INLINE int64 result(int64 n, int row, int column, int group) const {
    return (((n * rows.result + row) * columns.result + column) * groups + group) * outs;
  }
  INLINE int64 filter(int group, int out, int r, int s) const {
    return (((group * outs + out) * rows.size + r) * columns.size + s) * ins;
  }
};

KERNEL conv(const Args a, char*) {
  int64 n = thread_index();
  const int out = peel(n, a.outs), group = peel(n, a.groups);
  const int column = peel(n, a.columns.result), row = peel(n, a.rows.result);
  if (n >= a.batch) return;
  Wide<T> sum = 0;
  for (int r = 0; r < a.rows.size; ++r)
    for (int s = 0; s < a.columns.size; ++s) {
      const int h = a.rows.under(row, r), w = a.columns.under(column, s);
      if (h < 0 || w < 0) continue;
      const T *x = a.first + a.image(n, h, w, group), *filter = a.second + a.filter(group, out, r, s);
      for (int in = 0; in < a.ins; ++in) sum = fma(widen(x[in]), widen(filter[in]), sum);
    }
  a.to[thread_index()] = narrow<T>(sum);
}

KERNEL conv_input_grad(const Args a, char*) {
  int64 n = thread_index();
  const int in = peel(n, a.ins), group = peel(n, a.groups), w = peel(n, a.columns.image), h = peel(n, a.rows.image);
  if (n >= a.batch) return;
  Wide<T> sum = 0;
  for (int row = a.rows.first_over(h); row <= a.rows.last_over(h); ++row)
    for (int column = a.columns.first_over(w); column <= a.columns.last_over(w); ++column) {
      const int r = a.rows.tap_on(h, row), s = a.columns.tap_on(w, column);
      if (r < 0 || s < 0) continue;
      const T* dy = a.first + a.result(n, row, column, group);
      for (int out = 0; out < a.outs; ++out)
        sum = fma(widen(dy[out]), widen(a.second[a.filter(group, out, r, s) + in]), sum);
    }
  a.to[thread_index()] = narrow<T>(sum);
}

// One block for each weight.
KERNEL conv_filter_grad(const Args a, char*) {
  int64 group = blockIdx.x;
  const int in = peel(group, a.ins), s = peel(group, a.columns.size), r = peel(group, a.rows.size);
  const int out = peel(group, a.outs);
  Wide<T> sum[1] = {};
  for (int64 i = threadIdx.x; i < a.batch * a.rows.result * a.columns.result; i += blockDim.x) {
    int64 n = i;
    const int column = peel(n, a.columns.result), row = peel(n, a.rows.result);
    const int h = a.rows.under(row, r), w = a.columns.under(column, s);
    if (h < 0 || w < 0) continue;
    const T x = a.first[a.image(n, h, w, group) + in], dy = a.second[a.result(n, row, column, group) + out];
    sum[0] = fma(widen(x), widen(dy), sum[0]);
  }
  reduce_row<Sum>(sum);
  if (threadIdx.x == 0) a.to[blockIdx.x] = narrow<T>(sum[0]);
}
