// Reductions across a block and a grid, always in the same order. A block has at most 512 threads.

struct Sum { template <class T> static INLINE T join(T a, T b) { return a + b; } };
struct Prod { template <class T> static INLINE T join(T a, T b) { return a * b; } };
struct Max { template <class T> static INLINE T join(T a, T b) { return maximum(a, b); } };
struct Min { template <class T> static INLINE T join(T a, T b) { return minimum(a, b); } };

// The block's shared memory: 32 bytes for each thread.
INLINE void* shared_bytes() {
  __shared__ Pack<uint32, 8> area[512];
  return area;
}

// Shared memory for a row's reduction: a value for each warp.
template <class T> INLINE T* warp_totals() {
  __shared__ T totals[16];
  return totals;
}

// Reduces across threadIdx.x, with blockDim.x a power of two or a multiple of 32. Every thread gets the result.
template <class Op, class T> INLINE void reduce_row(T (&value)[1]) {
  UNROLL for (int gap = 16; gap; gap /= 2)
    if (gap < blockDim.x) value[0] = Op::join(value[0], __shfl_xor_sync(~0u, value[0], gap));
  if (blockDim.x <= 32) return;
  const int warps = blockDim.x / 32;
  T* row = warp_totals<T>() + threadIdx.y * warps;
  __syncthreads();
  if (threadIdx.x % 32 == 0) row[threadIdx.x / 32] = value[0];
  __syncthreads();
  // In pairs, which loses fewer digits than one running total. Past the last warp there is nothing to join.
  const int warp = threadIdx.x & (warps > 8 ? 15 : warps > 4 ? 7 : warps > 2 ? 3 : 1);
  value[0] = row[min(warp, warps - 1)];
  _Pragma("unroll 1") for (int gap = 1; gap < warps; gap *= 2) {
    const T other = __shfl_xor_sync(~0u, value[0], gap);
    const int mine = warp & -gap;  // the first of the warps that this value covers
    value[0] = (mine ^ gap) >= warps ? value[0] : mine >= warps ? other : Op::join(value[0], other);
  }
}

// Reduces across threadIdx.y. If blockDim.x divides 32, the block is whole warps. Every thread gets the result.
template <class Op, class T, int N> INLINE void reduce_column(T (&values)[N]) {
  static_assert(sizeof(values) <= 32, "the shared memory has no room for these");
  const int width = blockDim.x, threads = width * blockDim.y, thread = threadIdx.y * width + threadIdx.x;
  const bool by_warps = width <= 32 && !(width & (width - 1));  // whose rows can first be joined without shared memory
  for (int gap = 16; by_warps && gap >= width; gap /= 2)
    UNROLL for (int v = 0; v < N; ++v) values[v] = Op::join(values[v], __shfl_xor_sync(~0u, values[v], gap));
  const int row = by_warps ? thread / 32 : threadIdx.y, rows = by_warps ? threads / 32 : blockDim.y;
  if (rows == 1) return;
  T* area = (T*)shared_bytes();
  __syncthreads();
  if (!by_warps || thread % 32 < width)
    UNROLL for (int v = 0; v < N; ++v) area[(row * N + v) * width + threadIdx.x] = values[v];
  __syncthreads();
  for (int column = thread; column < N * width; column += threads) {
    T total = area[column];
    _Pragma("unroll 8") for (int other = 1; other < rows; ++other) total = Op::join(total, area[other * N * width + column]);
    area[column] = total;
  }
  __syncthreads();
  UNROLL for (int v = 0; v < N; ++v) values[v] = area[v * width + threadIdx.x];
}

// Sums across threadIdx.y, in a block of any shape. Only its first row of threads gets the result.
template <int N> INLINE void sum_into_first_row(float (&values)[N]) {
  Pack<float, N>* area = (Pack<float, N>*)shared_bytes() + threadIdx.x;
  __syncthreads();
  store(area[threadIdx.y * blockDim.x].items, values);
  __syncthreads();
  _Pragma("unroll 1") for (int y = 1; y < blockDim.y && !threadIdx.y; ++y)
    UNROLL for (int v = 0; v < N; ++v) values[v] += area[y * blockDim.x].items[v];
}

// Joins this lane's share of the `count` totals that blocks have left, `row` apart. Several loads are in flight at once.
template <class Op, class T, int N>
INLINE void join_parts(T (&values)[N], const T* parts, int64 row, uint32 count, uint32 lane, uint32 lanes) {
  constexpr int BATCH = sizeof(values) > 16 ? 4 : 8;
  for (uint32 first = lane; first < count; first += BATCH * lanes) {
    Pack<T, N> packs[BATCH];
    UNROLL for (int u = 0; u < BATCH; ++u) packs[u] = fetch<N>(parts + min(first + u * lanes, count - 1) * row);
    UNROLL for (int u = 0; u < BATCH; ++u)
      UNROLL for (int v = 0; v < N; ++v)
        values[v] = first + u * lanes < count ? Op::join(values[v], packs[u].items[v]) : values[v];
  }
}

// Whether this is the last of the blocks along gridDim.y to get here, and so can read what they all wrote.
// No block waits for another. The counters, at the start of the scratch memory, wrap back to zero.
INLINE bool arrives_last(char* scratch) {
  __shared__ bool last;
  __syncthreads();
  if (threadIdx.x == 0 && threadIdx.y == 0) {
    __threadfence();  // after the barrier, this covers the whole block's writes
    last = atomicInc((uint32*)scratch + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;
    __threadfence();
  }
  __syncthreads();
  return last;
}
