// Reductions across a block and a grid, always in the same order. Block sizes are powers of two.

struct Sum { template <class T> static INLINE T join(T a, T b) { return a + b; } };
struct Prod { template <class T> static INLINE T join(T a, T b) { return a * b; } };
struct Max { template <class T> static INLINE T join(T a, T b) { return maximum(a, b); } };
struct Min { template <class T> static INLINE T join(T a, T b) { return minimum(a, b); } };

// The block's own memory: 64 values for each of 16 warps.
template <class T> INLINE T* exchange_area() {
  __shared__ T area[16 * 64];
  return area;
}

// Across threadIdx.x. Every thread gets the result.
template <class Op, class T> INLINE void reduce_row(T (&value)[1]) {
  for (int gap = min(blockDim.x, 32u) / 2; gap; gap /= 2)
    value[0] = Op::join(value[0], __shfl_xor_sync(~0u, value[0], gap));
  if (blockDim.x <= 32) return;
  const int warps = blockDim.x / 32;
  T* row = exchange_area<T>() + threadIdx.y * warps;
  __syncthreads();
  if (threadIdx.x % 32 == 0) row[threadIdx.x / 32] = value[0];
  __syncthreads();
  value[0] = row[0];
  for (int warp = 1; warp < warps; ++warp) value[0] = Op::join(value[0], row[warp]);
}

// Across threadIdx.y, with blockDim.x at most 32 and N times that at most 64. Every thread gets the result.
template <class Op, class T, int N> INLINE void reduce_column(T (&values)[N]) {
  for (int gap = 16; gap >= blockDim.x; gap /= 2)
    UNROLL for (int v = 0; v < N; ++v) values[v] = Op::join(values[v], __shfl_xor_sync(~0u, values[v], gap));
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, warps = blockDim.x * blockDim.y / 32;
  if (warps == 1) return;
  T* area = exchange_area<T>();
  __syncthreads();
  if (thread % 32 < blockDim.x)
    UNROLL for (int v = 0; v < N; ++v) area[thread / 32 * 64 + v * blockDim.x + threadIdx.x] = values[v];
  __syncthreads();
  if (thread < N * blockDim.x) {
    T total = area[thread];
    UNROLL for (int warp = 1; warp < 16; ++warp) if (warp < warps) total = Op::join(total, area[warp * 64 + thread]);
    area[thread] = total;
  }
  __syncthreads();
  UNROLL for (int v = 0; v < N; ++v) values[v] = area[v * blockDim.x + threadIdx.x];
}

// Joins this lane's share of what the blocks along gridDim.y left, `row` apart. All its loads are in flight at once.
template <class Op, class T, int N>
INLINE void join_parts(T (&values)[N], const T* parts, int64 row, uint32 lane, uint32 lanes) {
  Pack<T, N> packs[PARTS_A_LANE];
  UNROLL for (int u = 0; u < PARTS_A_LANE; ++u) packs[u] = fetch<N>(parts + min(lane + u * lanes, gridDim.y - 1) * row);
  UNROLL for (int u = 0; u < PARTS_A_LANE; ++u)
    UNROLL for (int v = 0; v < N; ++v)
      values[v] = lane + u * lanes < gridDim.y ? Op::join(values[v], packs[u].items[v]) : values[v];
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
