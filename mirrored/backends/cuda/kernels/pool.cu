// Pooling of NHWC images of type T, V channels a thread. Gradients gather, so they need no atomics.

struct Args { const T* from; T* to; Winner* winner; int64 batch, channels; Axis rows, columns; };

enum Kind { SUM, MAX, PICK };

template <Kind kind> INLINE void pool(const Args& a) {
  const int64 i = thread_index();
  int64 n = i;
  const int c = peel(n, a.channels / V) * V, column = peel(n, a.columns.result), row = peel(n, a.rows.result);
  if (n >= a.batch) return;
  Wide<T> y[V];
  Winner winner[V] = {};
  UNROLL for (int v = 0; v < V; ++v) y[v] = kind == MAX ? -infinity() : 0;
  if (kind == PICK) load(winner, a.winner + i * V);
  for (int r = 0; r < (int)a.rows.size; ++r)
    for (int s = 0; s < (int)a.columns.size; ++s) {
      const int h = a.rows.under(row, r), w = a.columns.under(column, s), tap = r * (int)a.columns.size + s;
      if (h < 0 || w < 0) continue;
      Wide<T> x[V];
      load(x, a.from + ((n * a.rows.image + h) * a.columns.image + w) * a.channels + c);
      UNROLL for (int v = 0; v < V; ++v) {
        if (kind == MAX && x[v] > y[v]) winner[v] = tap;
        y[v] = kind == SUM ? y[v] + x[v] : kind == MAX ? maximum(y[v], x[v]) : winner[v] == tap ? x[v] : y[v];
      }
    }
  store(a.to + i * V, y);
  if (kind == MAX) store(a.winner + i * V, winner);
}

template <Kind kind> INLINE void unpool(const Args& a) {
  const int64 i = thread_index();
  int64 n = i;
  const int c = peel(n, a.channels / V) * V, w = peel(n, a.columns.image), h = peel(n, a.rows.image);
  if (n >= a.batch) return;
  Wide<T> dx[V] = {};
  for (int row = a.rows.first_over(h), bottom = a.rows.last_over(h); row <= bottom; ++row)
    for (int column = a.columns.first_over(w), right = a.columns.last_over(w); column <= right; ++column) {
      const int r = a.rows.tap_on(h, row), s = a.columns.tap_on(w, column), tap = r * (int)a.columns.size + s;
      if (r < 0 || s < 0) continue;
      const int64 at = ((n * a.rows.result + row) * a.columns.result + column) * a.channels + c;
      Wide<T> dy[V];
      Winner winner[V];
      load(dy, a.from + at);
      if (kind == MAX) load(winner, a.winner + at);
      UNROLL for (int v = 0; v < V; ++v) dx[v] += kind == SUM || winner[v] == tap ? dy[v] : 0;
    }
  store(a.to + i * V, dx);
}

KERNEL sum_pool(const Args a, char*) { pool<SUM>(a); }
KERNEL max_pool(const Args a, char*) { pool<MAX>(a); }
KERNEL pool_pick(const Args a, char*) { pool<PICK>(a); }
KERNEL sum_unpool(const Args a, char*) { unpool<SUM>(a); }
KERNEL max_unpool(const Args a, char*) { unpool<MAX>(a); }
