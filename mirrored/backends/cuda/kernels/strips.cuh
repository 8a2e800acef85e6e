// Depthwise convolutions of type T whose window fits in a thread's registers. Images are NHWC, and filters
// (height, width, channels).
//
// A thread has V channels of a strip that is TILE pixels wide, and walks down it. It loads each row of the source
// once, and adds it to all the rows of the target that it reaches, which are in registers until they are complete.
// A dilated window sees interleaved images that have nothing to do with each other, so a strip stays in one of those.

#define ROLLED _Pragma("unroll 1")

// A thread's channels of one pixel, as whole words. As 16-bit values they would be taken apart as soon as they were
// asked for, which would wait for the load.
template <int bytes> struct Bits { typedef Pack<uint32, bytes / 4> type; };
template <> struct Bits<2> { typedef Pack<uint16, 1> type; };
typedef Bits<sizeof(T) * V>::type Pixel;

template <class To, class From> INLINE To reinterpreted(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <int N> INLINE void unpack(Wide<T> (&values)[N][V], const Pixel (&pixels)[N]) {
  UNROLL for (int i = 0; i < N; ++i)
    UNROLL for (int v = 0; v < V; ++v) values[i][v] = widen(reinterpreted<Pack<T, V>>(pixels[i]).items[v]);
}

INLINE Pixel packed(const Wide<T> (&values)[V]) {
  Pack<T, V> pack;
  UNROLL for (int v = 0; v < V; ++v) pack.items[v] = narrow<T>(values[v]);
  return reinterpreted<Pixel>(pack);
}

INLINE void prefetch(const void* address) {
#ifdef __CUDACC__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Along one axis, UP pixels of the target go with DOWN of the source. One of the two is the stride: the input's
// gradient is the same convolution with the filters FLIPPED, from the smaller image to the larger.
template <int size, int up, int down, int offset> struct Slide {
  static constexpr int SIZE = size, UP = up, DOWN = down;

  // How many pixels of the source the first `count` of the target need.
  static INLINE constexpr int reach(int count) { return (size - 1 + (count - 1) * down - offset) / up + 1; }

  // The cell of the filter that takes one to the other, or -1.
  static INLINE constexpr int tap(int source, int target) {
    const int cell = source * up + offset - target * down;
    return cell < 0 || cell >= size ? -1 : FLIPPED ? size - 1 - cell : cell;
  }
};

typedef Slide<ROWS> Y;
typedef Slide<COLUMNS> X;
constexpr int SPAN = X::reach(TILE), SHIFT = TILE / X::UP * X::DOWN;  // the source's columns a strip, and between two
constexpr int LIVE = (Y::reach(Y::UP) + Y::DOWN - 1) / Y::DOWN;       // for how many steps a row stays incomplete
constexpr int SLABS = (CHANNELS / V + LANES - 1) / LANES;             // blocks that it takes to cover the channels
typedef MASK Mask;  // has SPAN bits

struct Extent { int32 height, width; uint32 pitch, : 32; };  // the pitch is a row's bytes

struct Args {
  const T *source, *second;  // the filters, or for their gradient that of the target
  T* target;
  int64 batch;
  Extent from, to;
  int64 top, left, row_spacing;  // the source's padding, and the dilation down
  int64 strips, bands, steps;    // across an image, down each interleaved one, and in a band
  int64 images;                  // for each thread
};

// A thread's share of the work. A step reads Y::DOWN rows and completes Y::UP.
struct Share {
  int channel, strip, phase, first_step, first_image, last_image;

  INLINE Share(const Args& a) {
    int64 index = blockIdx.x / SLABS * (int64)blockDim.y + threadIdx.y;
    channel = (blockIdx.x % SLABS * LANES + threadIdx.x) * V;
    strip = peel(index, a.strips), first_step = peel(index, a.bands) * (int)a.steps, phase = peel(index, a.row_spacing);
    first_image = index * a.images;
    last_image = channel < CHANNELS ? min(first_image + (int)a.images, (int)a.batch) - 1 : -1;
  }

  INLINE int column(int width) const { return strip / SPACING * SPACING * width + strip % SPACING; }
};

// N columns of one image of a tensor, with zeros around it. Rows are counted within the thread's interleaved image.
template <int N> struct Strip {
  static constexpr int GAP = SPACING * CHANNELS / V;  // between two columns, in `Pixel`s
  char* start;
  int height, top, spacing;
  uint32 pitch;
  Mask inside = 0;  // a bit for each column

  INLINE Strip(const T* tensor, const Extent& extent, int padding, int column, const Args& a, const Share& share)
      : height(extent.height), top(share.phase - padding), spacing(a.row_spacing), pitch(extent.pitch) {
    start = (char*)(tensor + ((int64)share.first_image * height * extent.width + column) * CHANNELS + share.channel);
    UNROLL for (int i = 0; i < N; ++i) inside |= (Mask)((uint32)(column + i * SPACING) < (uint32)extent.width) << i;
  }

  INLINE void next_image() { start += (int64)height * pitch; }
  INLINE int place(int row) const { return top + row * spacing; }
  INLINE bool is_above(int row) const { return place(row) < 0; }
  INLINE bool is_below(int row) const { return place(row) >= height; }
  INLINE bool has(int row) const { return (uint32)place(row) < (uint32)height; }
  INLINE Pixel* at(int row) const { return (Pixel*)(start + (uint64)(uint32)place(row) * pitch); }

  INLINE void read(Pixel (&pixels)[N], int row, bool is_wanted = true) const {
    const Mask present = is_wanted && has(row) ? inside : 0;
    Pixel* const first = at(row);
    UNROLL for (int i = 0; i < N; ++i) {
      pixels[i] = {};
      if (present >> i & 1) pixels[i] = first[i * GAP];
    }
  }

  INLINE void write(int row, const Wide<T> (&values)[N][V], bool is_wanted) const {
    const Mask present = is_wanted && has(row) ? inside : 0;
    Pixel* const first = at(row);
    UNROLL for (int i = 0; i < N; ++i)
      if (const Pixel pixel = packed(values[i]); present >> i & 1) first[i * GAP] = pixel;
  }

  // How far down the thread will read, if it ends each image before row `end`. Images lie one below the other.
  INLINE int horizon(int end, int images_left) const { return images_left * height + min(place(end), height); }

  // Registers hold too few loads in flight to keep the memory busy, so rows are prefetched into the cache AHEAD of
  // that.
  // This prefetches the SHIFT columns in the middle, and leaves the others to the neighbouring strips.
  INLINE void announce(int row, int horizon) const {
    const Mask present = AHEAD && (uint32)place(row) < (uint32)max(horizon, 0) ? inside : 0;
    Pixel* const first = at(row);
    UNROLL for (int i = max((N - SHIFT) / 2, 0); i < min((N + SHIFT) / 2, N); ++i)
      if (present >> i & 1) prefetch(first + i * GAP);
  }
};

// The rows of one image of the source, for the steps before `end`. Each is loaded a step before it is used.
struct Reader {
  const Strip<SPAN>& strip;
  const int end, horizon;
  Pixel next[Y::DOWN][SPAN];

  INLINE Reader(const Strip<SPAN>& strip, const Share& share, int image, int first, int end)
      : strip(strip), end(end), horizon(strip.horizon(end * Y::DOWN, share.last_image - image)) {
    UNROLL for (int q = 0; q < Y::DOWN; ++q) strip.read(next[q], first * Y::DOWN + q);
    if (image == share.first_image)
      ROLLED for (int row = 0; row < AHEAD; ++row) strip.announce((first + 1) * Y::DOWN + row, horizon);
  }

  INLINE void take(Wide<T> (&values)[SPAN][V], int step, int q) {
    unpack(values, next[q]);
    strip.read(next[q], (step + 1) * Y::DOWN + q, step + 1 < end);
    strip.announce((step + 1) * Y::DOWN + q + AHEAD, horizon);
  }
};

// Calls `term(cell, source column, target column, channel)` for each product between two rows.
template <class Term> INLINE void for_each_term(Term term) {
  UNROLL for (int i = 0; i < SPAN; ++i)
    UNROLL for (int t = 0; t < TILE; ++t)
      if (X::tap(i, t) >= 0)
        UNROLL for (int v = 0; v < V; ++v) term(X::tap(i, t), i, t, v);
}

// Shifts the live rows along, to make room at `rows[0]` for the next step's.
template <class Row> INLINE void age(Row (&rows)[LIVE]) {
  UNROLL for (int l = LIVE - 1; l > 0; --l) rows[l] = rows[l - 1];
  rows[0] = {};
}

struct Rows { Wide<T> values[Y::UP][TILE][V]; };  // of the target, for one step
