// Raises a float to the largest magnitude in up to TENSORS dense tensors of type T, which is no wider.
// Without their signs, floats are ordered as their bits are, with NaN above infinity. An integer maximum is the same
// in any order, so the atomic is deterministic.

struct Tensor { const T* values; int64 size, first_block; };
struct Args { uint32* largest; Tensor tensors[TENSORS]; };

KERNEL raise_to_largest(const Args a, char*) {
  int which = 0;
  UNROLL for (int t = 1; t < TENSORS; ++t) which += blockIdx.x >= (uint32)a.tensors[t].first_block;
  const Tensor tensor = a.tensors[which];
  const int64 start = (blockIdx.x - tensor.first_block) * BLOCK_ELEMENTS;
  uint32 largest = 0;
  UNROLL for (int u = 0; u < BLOCK_ELEMENTS / THREADS; ++u) {
    const int64 i = start + u * THREADS + threadIdx.x;
    if (i < tensor.size) largest = max(largest, __float_as_uint(widen(tensor.values[i])) & 0x7fffffffu);
  }
  UNROLL for (int lanes = 16; lanes; lanes /= 2) largest = max(largest, __shfl_xor_sync(0xffffffffu, largest, lanes));
  if (threadIdx.x % 32 == 0 && largest) atomicMax(a.largest, largest);
}
