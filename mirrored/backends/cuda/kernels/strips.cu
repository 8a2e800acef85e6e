// A depthwise convolution, or its input's gradient, by the strips of strips.cuh.

KERNEL __launch_bounds__(BLOCK, LEAST_BLOCKS) depthwise_strips(const Args a, char*) {
  const Share share(a);
  if (share.first_image > share.last_image) return;
  Strip<SPAN> source(a.source, a.from, a.top, share.column(SHIFT) - (int)a.left, a, share);
  Strip<TILE> target(a.target, a.to, 0, share.column(TILE), a, share);
  Wide<T> weights[Y::SIZE][X::SIZE][V];
  UNROLL for (int r = 0; r < Y::SIZE; ++r)
    UNROLL for (int s = 0; s < X::SIZE; ++s) load(weights[r][s], a.second + (r * X::SIZE + s) * CHANNELS + share.channel);

  // A band takes LIVE - 1 more steps than it completes. Of those, the ones that read only padding are left out.
  const int band_start = share.first_step, band_end = band_start + (int)a.steps;
  int first = band_start, end = band_end + LIVE - 1;
  while (first < band_start + LIVE - 1 && source.is_above(first * Y::DOWN + Y::DOWN - 1)) ++first;
  while (end > max(band_end, first) && source.is_below((end - 1) * Y::DOWN)) --end;

  for (int image = share.first_image; image <= share.last_image; ++image, source.next_image(), target.next_image()) {
    const auto write = [&](const Rows& rows, int step) {
      UNROLL for (int u = 0; u < Y::UP; ++u) target.write(step * Y::UP + u, rows.values[u], step >= band_start && step < band_end);
    };
    Reader reader(source, share, image, first, end);
    Rows sums[LIVE] = {};
    ROLLED for (int step = first; step < end; ++step) {
      age(sums);
      UNROLL for (int q = 0; q < Y::DOWN; ++q) {
        Wide<T> x[SPAN][V];
        reader.take(x, step, q);
        UNROLL for (int l = LIVE - 1; l >= 0; --l)
          UNROLL for (int u = 0; u < Y::UP; ++u)
            if (const int r = Y::tap(l * Y::DOWN + q, u); r >= 0)
              for_each_term([&](int s, int i, int t, int v) {
                sums[l].values[u][t][v] = fma(x[i][v], weights[r][s][v], sums[l].values[u][t][v]);
              });
      }
      write(sums[LIVE - 1], step - (LIVE - 1));
    }
    UNROLL for (int l = 0; l < LIVE - 1; ++l) write(sums[l], end - 1 - l);
  }
}
