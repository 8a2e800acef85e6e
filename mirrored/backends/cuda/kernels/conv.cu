// Plain convolutions of type T, for the rare problem that cuDNN has no deterministic kernel for.
// Volumes are NDHWC, and filters (out, depth, height, width, in). An image is a volume of one plane.

struct Args {
  const T *first, *second;  // the primitive's operands
  T* to;
  int64 batch, groups, ins, outs;  // channels a group
  Axis axes[3];
};

typedef int Point[3];
typedef int64 Axis::*Extent;  // `image`, `size` or `result`

INLINE void peel_point(Point& point, int64& index, const Args& a, Extent extent) {
  UNROLL for (int i = 2; i >= 0; --i) point[i] = peel(index, a.axes[i].*extent);
}

INLINE int64 place(int64 outer, const Point& point, const Args& a, Extent extent) {
  UNROLL for (int i = 0; i < 3; ++i) outer = outer * (a.axes[i].*extent) + point[i];
  return outer;
}

INLINE int64 volume(const Args& a, Extent extent) { return a.axes[0].*extent * a.axes[1].*extent * a.axes[2].*extent; }

// Finds the pixel under one cell of the window. False if that is padding.
INLINE bool find_pixel(Point& pixel, const Point& position, const Point& cell, const Args& a) {
  UNROLL for (int i = 0; i < 3; ++i) pixel[i] = a.axes[i].under(position[i], cell[i]);
  return (pixel[0] | pixel[1] | pixel[2]) >= 0;
}

template <class Visit> INLINE void for_each_cell(const Args& a, Visit visit) {
  Point cell;
  for (cell[0] = 0; cell[0] < a.axes[0].size; ++cell[0])
    for (cell[1] = 0; cell[1] < a.axes[1].size; ++cell[1])
      for (cell[2] = 0; cell[2] < a.axes[2].size; ++cell[2]) visit(cell);
}

KERNEL conv(const Args a, char*) {
  int64 n = thread_index();
  const int out = peel(n, a.outs), group = peel(n, a.groups);
  Point position, pixel;
  peel_point(position, n, a, &Axis::result);
  if (n >= a.batch) return;
  Wide<T> sum = 0;
  for_each_cell(a, [&](const Point& cell) {
    if (!find_pixel(pixel, position, cell, a)) return;
    const T* x = a.first + (place(n, pixel, a, &Axis::image) * a.groups + group) * a.ins;
    const T* filter = a.second + place(group * a.outs + out, cell, a, &Axis::size) * a.ins;
    for (int in = 0; in < a.ins; ++in) sum = fma(widen(x[in]), widen(filter[in]), sum);
  });
  a.to[thread_index()] = narrow<T>(sum);
}

KERNEL conv_input_grad(const Args a, char*) {
  int64 n = thread_index();
  const int in = peel(n, a.ins), group = peel(n, a.groups);
  Point pixel, position;
  peel_point(pixel, n, a, &Axis::image);
  if (n >= a.batch) return;
  Wide<T> sum = 0;
  for_each_cell(a, [&](const Point& cell) {
    UNROLL for (int i = 0; i < 3; ++i) position[i] = a.axes[i].position_of(pixel[i], cell[i]);
    if ((position[0] | position[1] | position[2]) < 0) return;
    const T* dy = a.first + (place(n, position, a, &Axis::result) * a.groups + group) * a.outs;
    for (int out = 0; out < a.outs; ++out) {
      const T weight = a.second[place(group * a.outs + out, cell, a, &Axis::size) * a.ins + in];
      sum = fma(widen(dy[out]), widen(weight), sum);
    }
  });
  a.to[thread_index()] = narrow<T>(sum);
}

// One block for each weight.
KERNEL conv_filter_grad(const Args a, char*) {
  int64 group = blockIdx.x;
  const int in = peel(group, a.ins);
  Point cell, position, pixel;
  peel_point(cell, group, a, &Axis::size);
  const int out = peel(group, a.outs);
  Wide<T> sum[1] = {};
  for (int64 i = threadIdx.x; i < a.batch * volume(a, &Axis::result); i += blockDim.x) {
    int64 n = i;
    peel_point(position, n, a, &Axis::result);
    if (!find_pixel(pixel, position, cell, a)) continue;
    const T x = a.first[(place(n, pixel, a, &Axis::image) * a.groups + group) * a.ins + in];
    sum[0] = fma(widen(x), widen(a.second[(i * a.groups + group) * a.outs + out]), sum[0]);
  }
  reduce_row<Sum>(sum);
  if (threadIdx.x == 0) a.to[blockIdx.x] = narrow<T>(sum[0]);
}
