// The gradient of a depthwise convolution's filters, by the strips of strips.cuh.

// Leaves the block's total in the scratch memory, as one of the parts that `sum_parts` adds.
INLINE void store_part(const Wide<T> (&sums)[Y::SIZE][X::SIZE][V], char* scratch) {
  constexpr int WORKERS = BLOCK / LANES, WIDTH = LANES * V;
  __shared__ Pack<Wide<T>, V> area[WORKERS][X::SIZE][LANES];
  Wide<T>* part = (Wide<T>*)(scratch + COUNTER_BYTES) + (int64)(blockIdx.x / SLABS) * Y::SIZE * X::SIZE * CHANNELS;
  UNROLL for (int r = 0; r < Y::SIZE; ++r) {
    __syncthreads();
    UNROLL for (int s = 0; s < X::SIZE; ++s) store(area[threadIdx.y][s][threadIdx.x].items, sums[r][s]);
    __syncthreads();
    ROLLED for (int i = threadIdx.y * LANES + threadIdx.x; i < X::SIZE * WIDTH; i += BLOCK) {
      const int s = i / WIDTH, c = i % WIDTH, channel = blockIdx.x % SLABS * WIDTH + c;
      Wide<T> total = 0;
      for (int worker = 0; worker < WORKERS; ++worker) total += area[worker][s][c / V].items[c % V];
      if (channel < CHANNELS) part[(r * X::SIZE + s) * CHANNELS + channel] = total;
    }
  }
}

// The same walk with the roles changed: the target's gradient is read, and the sums are the filters'.
KERNEL __launch_bounds__(BLOCK, LEAST_BLOCKS) depthwise_filter_strips(const Args a, char* scratch) {
  const Share share(a);
  Strip<SPAN> source(a.source, a.from, a.top, share.column(SHIFT) - (int)a.left, a, share);
  Strip<TILE> target(a.second, a.to, 0, share.column(TILE), a, share);
  Wide<T> sums[Y::SIZE][X::SIZE][V] = {};

  // Bands share out the source's rows, from the first step that reads any.
  const int first = share.first_step + max(-source.top, 0) / source.spacing / Y::DOWN;
  int end = first + (int)a.steps;
  while (end > first && source.is_below((end - 1) * Y::DOWN)) --end;

  for (int image = share.first_image; image <= share.last_image; ++image, source.next_image(), target.next_image()) {
    Reader reader(source, share, image, first, end);
    Pixel next[TILE];
    Rows dy[LIVE];
    UNROLL for (int l = 0; l < LIVE - 1; ++l) {
      target.read(next, first - 1 - l);
      unpack(dy[l].values[0], next);
    }
    target.read(next, first);
    ROLLED for (int step = first; step < end; ++step) {
      age(dy);
      unpack(dy[0].values[0], next);
      target.read(next, step + 1, step + 1 < end);
      UNROLL for (int q = 0; q < Y::DOWN; ++q) {
        Wide<T> x[SPAN][V];
        reader.take(x, step, q);
        UNROLL for (int l = 0; l < LIVE; ++l)
          if (const int r = Y::tap(l * Y::DOWN + q, 0); r >= 0)
            for_each_term([&](int s, int i, int t, int v) {
              sums[r][s][v] = fma(x[i][v], dy[l].values[0][t][v], sums[r][s][v]);
            });
      }
    }
  }
  store_part(sums, scratch);
}
