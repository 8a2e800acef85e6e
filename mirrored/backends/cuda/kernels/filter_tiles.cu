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

struct Stage {
  Tile<TILE_HEIGHT, TILE_WIDTH, OUTS> dy;
  Tile<HALO_HEIGHT, HALO_WIDTH, INS> x;
};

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

INLINE void copy_tile(Stage& stage, int64 tile, const Job& job, const Args& a) {
  const int left = peel(tile, pieces(a.across.result, TILE_WIDTH)) * TILE_WIDTH;
  const int top = peel(tile, pieces(a.down.result, TILE_HEIGHT)) * TILE_HEIGHT;
  const int out = job.out + stage.dy.own_channel(), in = job.in + stage.x.own_channel();
  stage.dy.copy<32 * WARPS>(a.dy, tile, a.down.result, a.across.result, a.outs, top, left, out < a.outs ? out : -1);
  const int plane = a.depth.under(peel(tile, a.depth.result), job.plane);
  stage.x.copy<32 * WARPS>(a.x, plane < 0 ? -1 : tile * a.depth.image + plane, a.down.image, a.across.image, a.ins,
                           top * STRIDE_DOWN + job.top * DILATION_DOWN - a.down.before,
                           left * STRIDE_ACROSS + job.left * DILATION_ACROSS - a.across.before, in < a.ins ? in : -1);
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
      load_transposed_matrices(dy[o], stage.dy.address(first + row + late, 16 * o + odd));
    const uint32 pixel = first + row + odd;
    const uint32 corner = pixel / TILE_WIDTH * STRIDE_DOWN * HALO_WIDTH + pixel % TILE_WIDTH * STRIDE_ACROSS;
    UNROLL for (int tap = 0; tap < TAPS; ++tap) {
      const uint32 cell = min(cell_of(tap), PANE_HEIGHT * PANE_WIDTH - 1);
      const uint32 shift = cell / PANE_WIDTH * DILATION_DOWN * HALO_WIDTH + cell % PANE_WIDTH * DILATION_ACROSS;
      UNROLL for (int i = 0; i < INS / 16; ++i) {
        uint32 x[4];
        load_transposed_matrices(x, stage.x.address(corner + shift, 16 * i + late));
        UNROLL for (int o = 0; o < OUTS / 16; ++o) {
          if (DIAGONAL && o != i) continue;  // no group lies across 16 channels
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
  const Job job(a);
  const int tiles = a.batch * a.depth.result * pieces(a.down.result, TILE_HEIGHT) * pieces(a.across.result, TILE_WIDTH);
  Sums sums = {};
  for_each_tile<Stage>(job.part, tiles, a.parts, [&](Stage& stage, int tile) { copy_tile(stage, tile, job, a); },
                       [&](const Stage& stage, int) { accumulate(sums, stage); });
  store_part(sums, job, a, scratch);
}
