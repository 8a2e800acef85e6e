// Pooling of NDHWC volumes of type T, V channels a thread. An image is a volume of one plane.
// Gradients gather, so they need no atomics.
//
// The window's SIZES and STRIDES are known here, so that loops unroll and a thread's loads are all in flight at once.
// For the same reason a load in the padding is not skipped: it reads the nearest pixel, which is in the window too.

struct Args { const T* from; T* to; Winner* winner; const T* bias; int64 batch, vectors; Axis axes[3]; };

enum Kind { AVERAGE, MAX, PICK };

struct Point {
  int z, y, x;
  INLINE constexpr int operator[](int axis) const { return axis == 0 ? z : axis == 1 ? y : x; }
  INLINE constexpr int volume() const { return z * y * x; }
  INLINE constexpr Point point(int index) const { return {index / (y * x), index / x % y, index % x}; }
  INLINE constexpr int index(Point at) const { return (at.z * y + at.y) * x + at.x; }
};

template <class Rule> INLINE constexpr Point by_axis(Rule rule) { return {rule(0), rule(1), rule(2)}; }
template <class Test> INLINE constexpr bool on_all_axes(Test test) { return test(0) & test(1) & test(2); }

INLINE constexpr Point size() { return {SIZES}; }
INLINE constexpr Point stride() { return {STRIDES}; }

// The thread's channels and its place in a grid of `extent`. The sample is left in `n`.
INLINE Point locate(int64& n, int& vector, const Args& a, Point extent) {
  vector = peel(n, a.vectors);
  const int x = peel(n, extent.x), y = peel(n, extent.y);
  return {RANK == 3 ? peel(n, extent.z) : 0, y, x};
}

INLINE bool contains(Point extent, Point at) {
  return on_all_axes([&](int i) { return (uint32)at[i] < (uint32)extent[i]; });
}

INLINE Point nearest(Point extent, Point at) {
  return by_axis([&](int i) { return max(0, min(at[i], extent[i] - 1)); });
}

// A pixel's offset within one sample.
INLINE int offset(Point extent, Point at, const Args& a) { return extent.index(at) * (int)a.vectors * V; }

INLINE Point image(const Args& a) { return by_axis([&](int i) { return RANK + i > 2 ? (int)a.axes[i].image : 1; }); }
INLINE Point result(const Args& a) { return by_axis([&](int i) { return RANK + i > 2 ? (int)a.axes[i].result : 1; }); }
INLINE Point before(const Args& a) { return by_axis([&](int i) { return RANK + i > 2 ? (int)a.axes[i].before : 0; }); }

// One over the number of the image's pixels that the window covers at this position.
INLINE Wide<T> share(Point position, const Args& a) {
  const Point covered = by_axis([&](int i) {
    const int start = position[i] * stride()[i] - before(a)[i];
    return min(start + size()[i], image(a)[i]) - max(start, 0);
  });
  return 1 / (Wide<T>)covered.volume();
}

// As `maximum`, which passes on a NaN, in one instruction where the card has it.
template <class U> INLINE U larger(U a, U b) { return maximum(a, b); }
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800
INLINE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// If it `rectifies`, it pools relu(x + bias), with that sum rounded as if it had been stored.
template <Kind kind, bool rectifies = false> INLINE void pool(const Args& a) {
  const int64 i = thread_index();
  int64 n = i;
  int vector;
  const Point position = locate(n, vector, a, result(a));
  if (n >= a.batch) return;
  const T* from = a.from + (n * image(a).volume() * a.vectors + vector) * V;
  Wide<T> y[V], bias[V];
  Winner picked[V];
  int winner[V] = {};
  UNROLL for (int v = 0; v < V; ++v) y[v] = kind == MAX ? -infinity() : 0;
  if (kind == PICK) load(picked, a.winner + i * V);
  if (rectifies) load(bias, a.bias + vector * V);
  const Point start = by_axis([&](int i) { return position[i] * stride()[i] - before(a)[i]; });
  _Pragma("unroll 9") for (int cell = 0; cell < size().volume(); ++cell) {
    const Point at = by_axis([&](int i) { return start[i] + size().point(cell)[i]; }), pixel = nearest(image(a), at);
    const int tap = size().index(by_axis([&](int i) { return pixel[i] - start[i]; }));
    Wide<T> x[V];
    load(x, from + offset(image(a), pixel, a));
    UNROLL for (int v = 0; v < V; ++v) {
      if (rectifies) x[v] = larger(widen(narrow<T>(x[v] + bias[v])), Wide<T>(0));
      if (kind == AVERAGE && tap == cell) y[v] += x[v];
      if (kind == PICK && picked[v] == cell && tap == cell) y[v] = x[v];
      if (kind == MAX) winner[v] = x[v] > y[v] ? tap : winner[v], y[v] = larger(y[v], x[v]);
    }
  }
  UNROLL for (int v = 0; v < V; ++v) picked[v] = winner[v], y[v] *= kind == AVERAGE ? share(position, a) : 1;
  store(a.to + i * V, y);
  if (kind == MAX) store(a.winner + i * V, picked);
}

// A thread has a cell of the padded image. With a stride of 2 that is two pixels, which the same windows cover.
INLINE constexpr int cell_size(int axis) { return stride()[axis] == 2 ? 2 : 1; }
INLINE constexpr int overlap(int axis) { return (size()[axis] + stride()[axis] - 1) / stride()[axis]; }

template <Kind kind> INLINE void unpool(const Args& a) {
  constexpr Point cell = {cell_size(0), cell_size(1), cell_size(2)}, windows = {overlap(0), overlap(1), overlap(2)};
  int64 n = thread_index();
  int vector;
  const Point cells = by_axis([&](int i) { return (before(a)[i] % cell[i] + image(a)[i] + cell[i] - 1) / cell[i]; });
  const Point place = locate(n, vector, a, cells);
  if (n >= a.batch) return;
  const Point corner = by_axis([&](int i) { return (place[i] + before(a)[i] / cell[i]) * cell[i]; });
  const int64 from = (n * result(a).volume() * a.vectors + vector) * V;
  Wide<T> dx[cell.volume()][V] = {};
  _Pragma("unroll 9") for (int w = 0; w < windows.volume(); ++w) {
    const Point position = by_axis([&](int i) { return (int)((uint32)corner[i] / stride()[i]) - windows.point(w)[i]; });
    const int64 at = from + offset(result(a), nearest(result(a), position), a);
    Wide<T> dy[V];
    Winner winner[V];
    load(dy, a.from + at);
    if (kind == MAX) load(winner, a.winner + at);
    UNROLL for (int v = 0; v < V; ++v)
      dy[v] = contains(result(a), position) ? kind == MAX ? dy[v] : dy[v] * share(position, a) : 0;
    UNROLL for (int p = 0; p < cell.volume(); ++p) {
      const Point tap = by_axis([&](int i) {
        const int phase = stride()[i] > 2 ? (uint32)corner[i] % stride()[i] : cell.point(p)[i];
        return windows.point(w)[i] * stride()[i] + phase;
      });
      UNROLL for (int v = 0; v < V; ++v)
        if (contains(size(), tap) && (kind == AVERAGE || winner[v] == size().index(tap))) dx[p][v] += dy[v];
    }
  }
  T* to = a.to + (n * image(a).volume() * a.vectors + vector) * V;
  UNROLL for (int p = 0; p < cell.volume(); ++p) {
    const Point at = by_axis([&](int i) { return corner[i] + cell.point(p)[i] - before(a)[i]; });
    if (contains(image(a), at)) store(to + offset(image(a), at, a), dx[p]);
  }
}

KERNEL average_pool(const Args a, char*) { pool<AVERAGE>(a); }
KERNEL max_pool(const Args a, char*) { pool<MAX>(a); }
KERNEL rectified_max_pool(const Args a, char*) { pool<MAX, true>(a); }
KERNEL pool_pick(const Args a, char*) { pool<PICK>(a); }
KERNEL average_unpool(const Args a, char*) { unpool<AVERAGE>(a); }
KERNEL max_unpool(const Args a, char*) { unpool<MAX>(a); }
