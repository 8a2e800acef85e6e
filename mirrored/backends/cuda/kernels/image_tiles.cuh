// Copying tiles of NHWC images of 16-bit type T into shared memory, for products on tensor cores.

// A rectangle that is WIDTH pixels wide. The extra 16 bytes put eight neighbouring pixels in different banks.
template <int HEIGHT, int WIDTH, int CHANNELS> struct Tile {
  static constexpr int CHUNKS = CHANNELS / 8;
  T pixels[HEIGHT * WIDTH][CHANNELS + 8];

  // The first of the tile's eight channels that this thread copies.
  static INLINE int own_channel() { return threadIdx.x % CHUNKS * 8; }

  // Starts to copy, with the tensor's `channel` for the thread's own. If that or the image is -1, or a pixel lies
  // outside the image, the tile gets zeros.
  template <int COPIERS>
  INLINE void copy(const T* tensor, int image, int height, int width, int channels, int top, int left, int channel) {
    const T* start = tensor + (int64)image * height * width * channels + channel;
    const uint32 rows = (image | channel) >= 0 ? height : 0;
    _Pragma("unroll 4") for (uint32 pixel = threadIdx.x / CHUNKS; pixel < HEIGHT * WIDTH; pixel += COPIERS / CHUNKS) {
      const uint32 h = top + pixel / WIDTH, w = left + pixel % WIDTH;
      const bool is_inside = h < rows && w < (uint32)width;
      copy_async(&pixels[pixel][own_channel()], is_inside ? start + (h * width + w) * channels : tensor, is_inside);
    }
  }

  INLINE uint32 address(int pixel, int channel) const { return shared_address(&pixels[pixel][channel]); }
};

INLINE int pieces(int64 size, int piece) { return ((int)size + piece - 1) / piece; }

// Calls `use(stage, tile)` for every `step`-th tile, while `copy(stage, tile)` fetches the next into the other stage.
template <class Stage, class Copy, class Use> INLINE void for_each_tile(int first, int tiles, int step, Copy copy, Use use) {
  Stage* stages = (Stage*)dynamic_shared();
  if (first < tiles) copy(stages[0], first);
  for (int tile = first, now = 0; tile < tiles; tile += step, now ^= 1) {
    commit_copies();
    wait_for_copies();
    __syncthreads();
    if (tile + step < tiles) copy(stages[now ^ 1], tile + step);
    use(stages[now], tile);
  }
}
