// The largest magnitude in up to TENSORS dense tensors of floats, or whether that is finite.
// Without their signs, floats are ordered as their bits are, with NaN above infinity. An integer maximum is the same
// in any order, so the atomic is deterministic.

enum Type { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };
struct Tensor { const void* values; int64 size; int32 type, first_chunk; };
struct Args {
  void* result;
  int64 is_flag, continues;  // whether the result says "finite", and whether it holds that of an earlier launch
  int64 chunks;
  Tensor tensors[TENSORS];
};

constexpr uint32 INFINITE = 0x7f800000;

template <class T> INLINE uint32 magnitude(T x) { return __float_as_uint(widen(x)) & 0x7fffffffu; }
INLINE uint32 magnitude(double x) { return isfinite(x) ? 0 : INFINITE; }  // only flags are asked of these

template <class T> INLINE uint32 largest_in_chunk(const Tensor& tensor, int64 chunk) {
  constexpr int N = 16 / sizeof(T), LOADS = CHUNK_BYTES / 16 / THREADS, ELEMENTS = CHUNK_BYTES / sizeof(T);
  const T* values = (const T*)tensor.values + chunk * ELEMENTS;
  const int size = min(tensor.size - chunk * ELEMENTS, (int64)ELEMENTS), whole = (uint64)values % 16 ? 0 : size / N;
  Pack<T, N> x[LOADS] = {};
  UNROLL for (int u = 0; u < LOADS; ++u)
    if (u * THREADS + threadIdx.x < whole) x[u] = fetch<N>(values + (u * THREADS + threadIdx.x) * N);
  uint32 largest = 0;
  for (const Pack<T, N>& pack : x) UNROLL for (int v = 0; v < N; ++v) largest = max(largest, magnitude(pack.items[v]));
  for (int i = whole * N + threadIdx.x; i < size; i += THREADS) largest = max(largest, magnitude(values[i]));
  return largest;
}

KERNEL __launch_bounds__(THREADS) largest_magnitude(const Args a, char* scratch) {
  uint32 largest[1] = {};
  for (int chunk = blockIdx.x; chunk < a.chunks; chunk += gridDim.x) {
    int which = 0;
    UNROLL for (int step = TENSORS / 2; step; step /= 2) which += a.tensors[which + step].first_chunk <= chunk ? step : 0;
    const Tensor tensor = a.tensors[which];
    const int own = chunk - tensor.first_chunk;
    largest[0] = max(largest[0], tensor.type == FLOAT32    ? largest_in_chunk<float32>(tensor, own)
                                 : tensor.type == FLOAT16  ? largest_in_chunk<float16>(tensor, own)
                                 : tensor.type == BFLOAT16 ? largest_in_chunk<bfloat16>(tensor, own)
                                                           : largest_in_chunk<float64>(tensor, own));
  }
  reduce_row<Max>(largest);
  if (threadIdx.x) return;
  uint32 *arrived = (uint32*)scratch, *so_far = arrived + 1;  // two of the counters, which the last block clears
  atomicMax(so_far, largest[0]);
  __threadfence();
  if (atomicInc(arrived, gridDim.x - 1) != gridDim.x - 1) return;
  __threadfence();
  const uint32 all = atomicExch(so_far, 0u);
  if (a.is_flag) *(bool*)a.result = all < INFINITE && (!a.continues || *(bool*)a.result);
  else *(uint32*)a.result = max(all, a.continues ? *(uint32*)a.result : 0u);
}
