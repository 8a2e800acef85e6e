// A convolution with few channels in a group, or its input's gradient, on tensor cores. Images are NHWC of 16-bit
// type T, and filters (out, height, width, in).
//
// A unit is one group, or a few small ones with zeros for the filters between them. It takes INS channels of the source
// to OUTS of the target, both rounded up to 16. A warp keeps all of one unit's filters in registers. A block has UNITS
// of them, and copies what they read for one tile of positions at a time into shared memory. If there is one group,
// with a wide target, the units divide that among them and the source is SHARED.

// Along one axis, a position has UP pixels of the target, and is DOWN pixels of the source from the next.
template <int size, int stride, int dilation, int before> struct Slide {
  static constexpr int SIZE = size, UP = BACKWARD ? stride : 1, DOWN = BACKWARD ? 1 : stride;
  static constexpr int REACH = (size - 1) * dilation;
  static constexpr int LEAD = !BACKWARD ? before : REACH > before ? (REACH - before + stride - 1) / stride : 0;

  // The source's pixel that this cell of the window takes to that of the target, counted from LEAD before the
  // position's own. It is -1 if there is none.
  static INLINE constexpr int source(int target, int tap) {
    const int start = target + before + LEAD * stride - tap * dilation;
    return !BACKWARD ? tap * dilation : start % stride ? -1 : start / stride;
  }
};

typedef Slide<ROWS> Y;
typedef Slide<COLUMNS> X;
typedef Tile<HALO_HEIGHT, HALO_WIDTH, SHARED ? INS : UNITS * INS> Stage;
constexpr int TAPS = Y::SIZE * X::SIZE, FRAGMENTS = TAPS * (INS / 16) * (OUTS / 16), RUN = OUTS / 4;

struct Side { int64 height, width, channels, unit, group; };  // the last three count channels

struct Args {
  const T *source, *filters;
  T* target;
  int64 batch, units, parts;
  Side from, to;
};

// The filters as the lanes' operands, with shape (units, FRAGMENTS, 32).
INLINE Pack<uint32, 4>* fragments_in(char* scratch) { return (Pack<uint32, 4>*)(scratch + COUNTER_BYTES); }

INLINE int first_in(int unit, const Args& a) { return SHARED ? 0 : unit * a.from.unit; }

INLINE T weight(const Args& a, int unit, int tap, int in, int out) {
  if (in >= a.from.unit || out >= a.to.unit) return {};
  in += first_in(unit, a), out += unit * a.to.unit;
  const int from = a.from.group, to = a.to.group;
  if (in / from != out / to) return {};
  return a.filters[BACKWARD ? (in * TAPS + tap) * to + out % to : (out * TAPS + tap) * from + in % from];
}

// One word a thread. The columns are shuffled so that a lane's results are a RUN of neighbouring channels.
KERNEL arrange_filters(const Args a, char* scratch) {
  int64 unit = thread_index();
  const int word = peel(unit, 4), t = peel(unit, 4), g = peel(unit, 8);
  const int o = peel(unit, OUTS / 16), i = peel(unit, INS / 16), tap = peel(unit, TAPS);
  if (unit >= a.units) return;
  const int in = 16 * i + word % 2 * 8 + 2 * t, out = g / 2 * RUN + 4 * o + word / 2 * 2 + g % 2;
  put((T*)fragments_in(scratch) + 2 * thread_index(), Pack<T, 2>{weight(a, unit, tap, in, out), weight(a, unit, tap, in + 1, out)});
}

typedef Pack<uint32, 4> Filters[TAPS][INS / 16][OUTS / 16];
typedef float Sums[OUTS / 8][4];

// For 16 positions, the target's pixel (u, v) of each. `corner` is where the lane's row of the operand starts.
INLINE void accumulate(Sums& sums, const Filters& filters, const Stage& stage, int corner, int channel, int u, int v) {
  UNROLL for (int tap = 0; tap < TAPS; ++tap) {
    const int row = Y::source(u, tap / X::SIZE), column = X::source(v, tap % X::SIZE);
    if (row < 0 || column < 0) continue;
    UNROLL for (int i = 0; i < INS / 16; ++i) {
      uint32 x[4];
      load_matrices(x, stage.address(corner + row * HALO_WIDTH + column, channel + 16 * i));
      UNROLL for (int o = 0; o < OUTS / 8; ++o) {
        const uint32* words = filters[tap][i][o / 2].items + o % 2 * 2;
        mma<T>(sums[o], x, words[0], words[1]);
      }
    }
  }
}

struct Place { int image, top, left; };  // of a tile, in positions

INLINE Place place_of(int64 tile, const Args& a) {
  const int left = peel(tile, pieces(a.to.width, X::UP * TILE_WIDTH)) * TILE_WIDTH;
  const int top = peel(tile, pieces(a.to.height, Y::UP * TILE_HEIGHT)) * TILE_HEIGHT;
  return {(int)tile, top, left};
}

INLINE void write(const Sums& sums, T* image, const Place& place, uint32 first, int u, int v, const Args& a) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const uint32 position = first + 8 * half + threadIdx.x % 32 / 4;
    const int h = (place.top + position / TILE_WIDTH) * Y::UP + u, w = (place.left + position % TILE_WIDTH) * X::UP + v;
    Pack<uint32, RUN / 2> words;
    UNROLL for (int o = 0; o < OUTS / 8; ++o) words.items[o] = packed<T>(sums[o][2 * half], sums[o][2 * half + 1]);
    if (h < (int)a.to.height && w < (int)a.to.width && threadIdx.x % 4 * RUN < (int)a.to.unit)
      put((uint32*)(image + (h * (int)a.to.width + w) * (int)a.to.channels), words);
  }
}

KERNEL __launch_bounds__(BLOCK, LEAST_BLOCKS) conv_tiles(const Args a, char* scratch) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, slabs = pieces(a.units, UNITS);
  const int first_unit = blockIdx.x % slabs * UNITS, unit = first_unit + warp % UNITS;
  Filters filters;
  const Pack<uint32, 4>* fragments = fragments_in(scratch) + min(unit, (int)a.units - 1) * FRAGMENTS * 32 + lane;
  UNROLL for (int f = 0; f < FRAGMENTS; ++f)
    filters[f / (INS * OUTS / 256)][f / (OUTS / 16) % (INS / 16)][f % (OUTS / 16)] = fragments[32 * f];

  const int copied_unit = first_unit + Stage::own_channel() / INS, within = Stage::own_channel() % INS;
  const int copied = copied_unit < a.units && within < a.from.unit ? first_in(copied_unit, a) + within : -1;
  const auto copy = [&](Stage& stage, int tile) {
    const Place place = place_of(tile, a);
    stage.copy<BLOCK>(a.source, place.image, a.from.height, a.from.width, a.from.channels,
                      place.top * Y::DOWN - Y::LEAD, place.left * X::DOWN - X::LEAD, copied);
  };
  const auto use = [&](const Stage& stage, int tile) {
    if (unit >= a.units) return;
    const Place place = place_of(tile, a);
    T* image = a.target + place.image * a.to.height * a.to.width * a.to.channels + unit * a.to.unit + lane % 4 * RUN;
    _Pragma("unroll 1") for (uint32 first = warp / UNITS * 16; first < TILE_HEIGHT * TILE_WIDTH; first += BLOCK / 2 / UNITS) {
      const uint32 position = first + lane % 16;
      const int corner = position / TILE_WIDTH * Y::DOWN * HALO_WIDTH + position % TILE_WIDTH * X::DOWN;
      UNROLL for (int pixel = 0; pixel < Y::UP * X::UP; ++pixel) {
        Sums sums = {};
        accumulate(sums, filters, stage, corner, (SHARED ? 0 : warp % UNITS * INS) + lane / 16 * 8, pixel / X::UP, pixel % X::UP);
        write(sums, image, place, first, pixel / X::UP, pixel % X::UP, a);
      }
    }
  };
  const int tiles = a.batch * pieces(a.to.height, Y::UP * TILE_HEIGHT) * pieces(a.to.width, X::UP * TILE_WIDTH);
  for_each_tile<Stage>(blockIdx.x / slabs, tiles, a.parts, copy, use);
}
