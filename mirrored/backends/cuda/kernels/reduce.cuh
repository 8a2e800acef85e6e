// Reductions across a block and a grid, always in the same order. Block sizes are powers of two.

struct Sum { template <class T> static INLINE T join(T a, T b) { return a + b; } };
struct Prod { template <class T> static INLINE T join(T a, T b) { return a * b; } };
struct Max { template <class T> static INLINE T join(T a, T b) { return maximum(a, b); } };
struct Min { template <class T> static INLINE T join(T a, T b) { return minimum(a, b); } };

// The block's own memory: a value for each of 32 lanes in each of 16 warps, or 8 lanes of 8 values.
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

// Across threadIdx.y, with blockDim.x at most 32. Threads with threadIdx.y == 0 get the result.
template <class Op, class T, int N> INLINE void reduce_column(T (&values)[N]) {
  for (int gap = 16; gap >= blockDim.x; gap /= 2)
    UNROLL for (int v = 0; v < N; ++v) values[v] = Op::join(values[v], __shfl_xor_sync(~0u, values[v], gap));
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, warps = blockDim.x * blockDim.y / 32;
  if (warps == 1) return;
  T* column = exchange_area<T>() + threadIdx.x;
  __syncthreads();
  if (thread % 32 < blockDim.x)
    UNROLL for (int v = 0; v < N; ++v) column[(thread / 32 * N + v) * blockDim.x] = values[v];
  __syncthreads();
  if (threadIdx.y == 0)
    for (int warp = 1; warp < warps; ++warp)
      UNROLL for (int v = 0; v < N; ++v) values[v] = Op::join(values[v], column[(warp * N + v) * blockDim.x]);
}

// Whether this is the last of the blocks along gridDim.y to get here, and so can read what they all wrote.
// No block waits for another. The counters, at the start of the scratch memory, wrap back to zero.
INLINE bool arrives_last(char* scratch) {
  __shared__ bool last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0 && threadIdx.y == 0) {
    last = atomicInc((uint32*)scratch + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;
    __threadfence();
  }
  __syncthreads();
  return last;
}
