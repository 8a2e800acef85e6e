// Depthwise convolutions of type T, for windows that strips.cuh cannot take. Images are NHWC, and filters
// (height, width, channels).
//
// A thread has V channels of a tile: TILE pixels of one row, spaced so that their windows share the most pixels.
// It takes up to TAPS cells of a filter's row at a time, and loads all the pixels under them before it uses any.
// From one pixel of the tile to the next, a window moves on by SHIFT of those.

struct Args {
  const T *first, *second;  // the primitive's operands
  T* to;
  int64 batch, channels;
  int64 spacing, tiles;  // between the pixels of a tile, and how many tiles cover a row
  int64 parts;           // of the sum that is the filters' gradient
  int64 row_gcd, column_gcd;  // of each axis's stride and dilation
  Axis rows, columns;
};

constexpr int SPAN = (TILE - 1) * SHIFT + TAPS;

// Along one axis, the `count` products that make a result: pixel `pixel + i * pixel_step` of the source,
// which may lie outside it, times cell `tap + i * tap_step` of the filter.
struct Terms { int count, pixel, pixel_step, tap, tap_step; };

INLINE Terms forward_terms(const Axis& axis, int position) {
  return {(int)axis.size, position * (int)axis.stride - (int)axis.before, (int)axis.dilation, 0, 1};
}

// With a stride, only every so many cells ever land on this pixel of the image. The last comes first.
INLINE Terms backward_terms(const Axis& axis, int index, int gcd) {
  const int stride = axis.stride, dilation = axis.dilation, period = stride / gcd;
  for (int tap = (int)axis.size - 1; tap >= 0 && tap >= (int)axis.size - period; --tap) {
    const int start = index + (int)axis.before - tap * dilation;
    if (start % stride == 0) return {tap / period + 1, start / stride, dilation / gcd, tap, -period};
  }
  return {0, 0, 0, 0, 0};
}

// Tiles interleave: each run of `spacing` tiles covers `spacing * TILE` pixels.
INLINE int first_column(const Args& a, int tile) {
  return tile / (int)a.spacing * (int)a.spacing * TILE + tile % (int)a.spacing;
}

// N pixels of a row, `step` apart. Those outside it are zero.
template <int N>
INLINE void fetch_pixels(Pack<T, V> (&pixels)[N], const T* row, int width, int channels, int first, int step) {
  UNROLL for (int i = 0; i < N; ++i) {
    const int column = first + i * step;
    pixels[i] = {};
    if (column >= 0 && column < width) pixels[i] = fetch<V>(row + column * channels);
  }
}

template <bool backward> INLINE void correlate(const Args& a) {
  const int channels = a.channels;
  const int height = backward ? a.rows.image : a.rows.result, width = backward ? a.columns.image : a.columns.result;
  const int source_height = backward ? a.rows.result : a.rows.image;
  const int source_width = backward ? a.columns.result : a.columns.image;
  int64 n = thread_index();  // rows before tiles, so that a block's windows overlap in its cache
  const int c = peel(n, channels / V) * V, row = peel(n, height), column = first_column(a, peel(n, a.tiles));
  if (n >= a.batch || column >= width) return;
  const Terms down = backward ? backward_terms(a.rows, row, a.row_gcd) : forward_terms(a.rows, row);
  const Terms across = backward ? backward_terms(a.columns, column, a.column_gcd) : forward_terms(a.columns, column);
  Wide<T> sums[TILE][V] = {};
  for (int r = 0; r < down.count; ++r) {
    const int h = down.pixel + r * down.pixel_step;
    if (h < 0 || h >= source_height) continue;
    const T* source = a.first + (n * source_height + h) * source_width * channels + c;
    const T* filter = a.second + (down.tap + r * down.tap_step) * a.columns.size * channels + c;
    for (int done = 0; done < across.count; done += TAPS) {
      Pack<T, V> pixels[SPAN];
      fetch_pixels(pixels, source, source_width, channels, across.pixel + done * across.pixel_step, across.pixel_step);
      UNROLL for (int s = 0; s < TAPS; ++s) {
        if (done + s >= across.count) break;
        Wide<T> weight[V];
        load(weight, filter + (across.tap + (done + s) * across.tap_step) * channels);
        UNROLL for (int t = 0; t < TILE; ++t)
          UNROLL for (int v = 0; v < V; ++v)
            sums[t][v] = fma(widen(pixels[t * SHIFT + s].items[v]), weight[v], sums[t][v]);
      }
    }
  }
  T* to = a.to + (n * height + row) * width * channels + c;
  UNROLL for (int t = 0; t < TILE; ++t)
    if (const int at = column + t * (int)a.spacing; at < width) store(to + at * channels, sums[t]);
}

KERNEL __launch_bounds__(THREADS) depthwise_conv(const Args a, char*) { correlate<false>(a); }
KERNEL __launch_bounds__(THREADS) depthwise_input_grad(const Args a, char*) { correlate<true>(a); }

// A thread sums TAPS cells of one row of the filters, over every `parts`-th tile of the result. It leaves them for
// `sum_parts`, in scratch memory of shape (parts, height, width, channels).
KERNEL __launch_bounds__(THREADS) depthwise_filter_parts(const Args a, char* scratch) {
  const int channels = a.channels, size = a.columns.size, width = a.columns.result;
  int64 part = thread_index();
  const int c = peel(part, channels / V) * V, done = peel(part, (size + TAPS - 1) / TAPS) * TAPS;
  const int r = peel(part, a.rows.size);
  if (part >= a.parts) return;
  Wide<T> sums[TAPS][V] = {};
  for (int64 tile = part; tile < a.batch * a.tiles * a.rows.result; tile += a.parts) {
    int64 n = tile;
    const int row = peel(n, a.rows.result), column = first_column(a, peel(n, a.tiles)), h = a.rows.under(row, r);
    if (h < 0) continue;
    const Terms across = forward_terms(a.columns, column);
    const T* image_row = a.first + (n * a.rows.image + h) * a.columns.image * channels + c;
    Pack<T, V> x[SPAN], dy[TILE];
    fetch_pixels(x, image_row, a.columns.image, channels, across.pixel + done * across.pixel_step, across.pixel_step);
    fetch_pixels(dy, a.second + (n * a.rows.result + row) * width * channels + c, width, channels, column, a.spacing);
    UNROLL for (int t = 0; t < TILE; ++t)
      UNROLL for (int s = 0; s < TAPS; ++s)
        UNROLL for (int v = 0; v < V; ++v)
          sums[s][v] = fma(widen(x[t * SHIFT + s].items[v]), widen(dy[t].items[v]), sums[s][v]);
  }
  Wide<T>* to = (Wide<T>*)(scratch + COUNTER_BYTES) + ((part * a.rows.size + r) * size + done) * channels + c;
  UNROLL for (int s = 0; s < TAPS; ++s)
    if (done + s < size) store(to + s * channels, sums[s]);
}
