// Clears a flag if any of up to TENSORS dense tensors of type T holds an infinity or a NaN.

struct Tensor { const T* values; int64 size, first_block; };
struct Args { bool* flag; Tensor tensors[TENSORS]; };

KERNEL check_finite(const Args a, char*) {
  int which = 0;
  UNROLL for (int t = 1; t < TENSORS; ++t) which += blockIdx.x >= (uint32)a.tensors[t].first_block;
  const Tensor tensor = a.tensors[which];
  constexpr int N = 16 / sizeof(T);
  const int64 start = (blockIdx.x - tensor.first_block) * BLOCK_ELEMENTS;
  const T* values = tensor.values + start;
  const int size = min(tensor.size - start, (int64)BLOCK_ELEMENTS);
  Pack<T, N> x[BLOCK_ELEMENTS / N / THREADS] = {};
  UNROLL for (int u = 0; u < BLOCK_ELEMENTS / N / THREADS; ++u)
    if (u * THREADS + threadIdx.x < size / N) x[u] = fetch<N>(values + (u * THREADS + threadIdx.x) * N);
  bool finite = true;
  for (const Pack<T, N>& pack : x) UNROLL for (int v = 0; v < N; ++v) finite &= isfinite(widen(pack.items[v]));
  if (threadIdx.x < size % N) finite &= isfinite(widen(values[size - 1 - threadIdx.x]));
  if (!finite) *a.flag = false;
}
