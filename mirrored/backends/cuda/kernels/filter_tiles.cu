// The gradient of a convolution's filters on tensor cores, for 16-bit type T. Volumes are NDHWC, and filters
// (out, depth, height, width, in). An image is a volume of one plane.
//
// A block has OUTS by INS channels of a pane: PANE_HEIGHT by PANE_WIDTH cells in one plane of the window. It goes through
// its share of the result's tiles. For each, it copies the tile's gradient and the pixels under the pane into shared
// memory once, and each warp multiplies them for TAPS of the cells. The sums are left for `sum_parts`.

struct Args {
  const T *x, *dy;
  int64 batch, groups, ins, outs;  // channels in all
  int64 in_blocks, out_blocks, parts;
  Axis depth, down, across;
};

constexpr int WARPS = (PANE_HEIGHT * PANE_WIDTH + TAPS - 1) / TAPS, PIXELS = TILE_HEIGHT * TILE_WIDTH;
constexpr int HALO_HEIGHT = (TILE_HEIGHT - 1) * STRIDE_DOWN + (PANE_HEIGHT - 1) * DILATION_DOWN + 1;
constexpr int HALO_WIDTH = (TILE_WIDTH - 1) * STRIDE_ACROSS + (PANE_WIDTH - 1) * DILATION_ACROSS + 1;

// The extra 16 bytes put eight neighbouring pixels in different banks.
struct Stage { T dy[PIXELS][OUTS + 8], x[HALO_HEIGHT * HALO_WIDTH][INS + 8]; };

INLINE int pieces(int64 size, int piece) { return ((int)size + piece - 1) / piece; }

// Which filters a block sums, and which part of the sum.
struct Job {
  int in, out, plane, top, left, part;

  INLINE Job(const Args& a) {
    int64 index = blockIdx.x;
    left = peel(index, pieces(a.across.size, PANE_WIDTH)) * PANE_WIDTH;
    top = peel(index, pieces(a.down.size, PANE_HEIGHT)) * PANE_HEIGHT;
    plane = peel(index, a.depth.size), in = peel(index, a.in_blocks) * INS, out = peel(index, a.out_blocks) * OUTS;
    in += out / (int)(a.outs / a.groups) * (int)(a.ins / a.groups) / 8 * 8;  // where the first filter's group starts
    part = index;
  }
};

// Starts to copy a rectangle of one plane, which is -1 in the padding. What lies outside the tensor becomes zeros.
template <int WIDTH, int COUNT, int PITCH>
INLINE void copy_pixels(T (&to)[COUNT][PITCH], const T* tensor, int plane, int height, int width, int channels,
                        int top, int left, int first_channel) {
  constexpr int CHUNKS = PITCH / 8 - 1;
  const int channel = threadIdx.x % CHUNKS * 8;
  const T* start = tensor + (int64)plane * height * width * channels + first_channel + channel;
  const uint32 rows = plane >= 0 && first_channel + channel < channels ? height : 0;
  _Pragma("unroll 4") for (uint32 pixel = threadIdx.x / CHUNKS; pixel < COUNT; pixel += 32 * WARPS / CHUNKS) {
    const uint32 h = top + pixel / WIDTH, w = left + pixel % WIDTH;
    const bool is_inside = h < rows && w < (uint32)width;
    copy_async(&to[pixel][channel], is_inside ? start + (h * width + w) * channels : tensor, is_inside);
  }
}

INLINE void copy_tile(Stage& stage, int64 tile, const Job& job, const Args& a) {
  const int left = peel(tile, pieces(a.across.result, TILE_WIDTH)) * TILE_WIDTH;
  const int top = peel(tile, pieces(a.down.result, TILE_HEIGHT)) * TILE_HEIGHT;
  copy_pixels<TILE_WIDTH>(stage.dy, a.dy, tile, a.down.result, a.across.result, a.outs, top, left, job.out);
  const int plane = a.depth.under(peel(tile, a.depth.result), job.plane);
  copy_pixels<HALO_WIDTH>(stage.x, a.x, plane < 0 ? -1 : tile * a.depth.image + plane, a.down.image, a.across.image, a.ins,
                          top * STRIDE_DOWN + job.top * DILATION_DOWN - a.down.before,
                          left * STRIDE_ACROSS + job.left * DILATION_ACROSS - a.across.before, job.in);
  commit_copies();
}

typedef float Sums[TAPS][OUTS / 16][INS / 8][4];

// The pane's cell that a warp has at that place. The last warp may have some to spare.
INLINE int cell_of(int tap) { return threadIdx.x / 32 * TAPS + tap; }

// The products run over 16 pixels at a time. Both operands have them as rows, so both are loaded transposed.
INLINE void accumulate(Sums& sums, const Stage& stage) {
  const uint32 row = threadIdx.x % 8, odd = threadIdx.x & 8, late = threadIdx.x % 32 / 16 * 8;
  _Pragma("unroll 2") for (uint32 first = 0; first < PIXELS; first += 16) {
    uint32 dy[OUTS / 16][4];
    UNROLL for (int o = 0; o < OUTS / 16; ++o)
      load_transposed_matrices(dy[o], shared_address(&stage.dy[first + row + late][16 * o + odd]));
    const uint32 pixel = first + row + odd;
    const uint32 corner = pixel / TILE_WIDTH * STRIDE_DOWN * HALO_WIDTH + pixel % TILE_WIDTH * STRIDE_ACROSS;
    UNROLL for (int tap = 0; tap < TAPS; ++tap) {
      const uint32 cell = min(cell_of(tap), PANE_HEIGHT * PANE_WIDTH - 1);
      const uint32 shift = cell / PANE_WIDTH * DILATION_DOWN * HALO_WIDTH + cell % PANE_WIDTH * DILATION_ACROSS;
      UNROLL for (int i = 0; i < INS / 16; ++i) {
        uint32 x[4];
        load_transposed_matrices(x, shared_address(&stage.x[corner + shift][16 * i + late]));
        UNROLL for (int o = 0; o < OUTS / 16; ++o) {
          mma<T>(sums[tap][o][2 * i], dy[o], x[0], x[1]);
          mma<T>(sums[tap][o][2 * i + 1], dy[o], x[2], x[3]);
        }
      }
    }
  }
}

// Products between channels of different groups are dropped here.
INLINE void store_part(const Sums& sums, const Job& job, const Args& a, char* scratch) {
  const int ins = a.ins / a.groups, outs = a.outs / a.groups, filter = a.depth.size * a.down.size * a.across.size * ins;
  float* part = (float*)(scratch + COUNTER_BYTES) + job.part * a.outs * filter;
  UNROLL for (int o = 0; o < OUTS / 8; ++o) {
    const int out = job.out + 8 * o + threadIdx.x % 32 / 4, first = job.in + threadIdx.x % 4 * 2 - out / outs * ins;
    UNROLL for (int tap = 0; tap < TAPS; ++tap) {
      const int cell = cell_of(tap), r = job.top + cell / PANE_WIDTH, s = job.left + cell % PANE_WIDTH;
      if (out >= a.outs || cell >= PANE_HEIGHT * PANE_WIDTH || r >= a.down.size || s >= a.across.size) continue;
      float* to = part + out * filter + ((job.plane * (int)a.down.size + r) * (int)a.across.size + s) * ins;
      UNROLL for (int i = 0; i < INS / 8; ++i) {
        const float* pair = &sums[tap][o / 2][i][o % 2 * 2];
        if (const uint32 in = first + 8 * i; in < (uint32)ins) put(to + in, Pack<float, 2>{pair[0], pair[1]});
      }
    }
  }
}

KERNEL __launch_bounds__(32 * WARPS, LEAST_BLOCKS) filter_tiles(const Args a, char* scratch) {
  Stage* stages = (Stage*)dynamic_shared();
  const Job job(a);
  const int tiles = a.batch * a.depth.result * pieces(a.down.result, TILE_HEIGHT) * pieces(a.across.result, TILE_WIDTH);
  Sums sums = {};
  if (job.part < tiles) copy_tile(stages[0], job.part, job, a);
  for (int tile = job.part, now = 0; tile < tiles; tile += a.parts, now ^= 1) {
    wait_for_copies();
    __syncthreads();
    if (tile + a.parts < tiles) copy_tile(stages[now ^ 1], tile + a.parts, job, a);
    accumulate(sums, stages[now]);
  }
  store_part(sums, job, a, scratch);
}
