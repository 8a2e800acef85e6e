// Unfolds NHWC images of type T into one row of `width` for each position of a window, V values a thread.
// The window is TALL by WIDE over CHANNELS channels. The rest of a row is zeros.

struct Args { const T* x; T* rows; int64 batch, width; Axis down, across; };

KERNEL patches(const Args a, char*) {
  int64 n = thread_index();
  const int start = peel(n, a.width / V) * V, column = peel(n, a.across.result), row = peel(n, a.down.result);
  if (n >= a.batch) return;
  const T* image = a.x + n * a.down.image * a.across.image * CHANNELS;
  Pack<T, V> values = {};
  UNROLL for (int v = 0; v < V; ++v) {
    const uint32 place = start + v, tap = place / CHANNELS;
    const int h = a.down.under(row, tap / WIDE), w = a.across.under(column, tap % WIDE);
    if (tap < TALL * WIDE && h >= 0 && w >= 0) values.items[v] = image[(h * a.across.image + w) * CHANNELS + place % CHANNELS];
  }
  put(a.rows + thread_index() * V, values);
}
