// Uniform numbers of type T, bit for bit those of NumPy's PCG64. Each step of the generator gives two.

struct Uint128 { uint64 low, high; };
struct Args { T* target; int64 count, skipped; Uint128 state, increment; float64 scale, offset; };

INLINE Uint128 operator+(Uint128 a, Uint128 b) { return {a.low + b.low, a.high + b.high + (a.low + b.low < a.low)}; }
INLINE Uint128 operator*(Uint128 a, Uint128 b) {
  return {a.low * b.low, __umul64hi(a.low, b.low) + a.low * b.high + a.high * b.low};
}

// Any number of steps takes a state to state * times + plus.
struct Jump { Uint128 times, plus; };

INLINE Jump jump(Uint128 increment, int64 steps) {
  Jump total = {{1, 0}, {0, 0}}, doubling = {{0x4385df649fccf645, 0x2360ed051fc65da4}, increment};
  for (; steps; steps >>= 1) {
    if (steps & 1) total = {total.times * doubling.times, total.plus * doubling.times + doubling.plus};
    doubling = {doubling.times * doubling.times, doubling.plus * doubling.times + doubling.plus};
  }
  return total;
}

KERNEL pcg_uniform(const Args a, char*) {
  const int64 threads = (int64)gridDim.x * blockDim.x;
  const Jump first = jump(a.increment, thread_index() + 1), next = jump(a.increment, threads);
  Uint128 state = a.state * first.times + first.plus;
  for (int64 i = 2 * thread_index() - a.skipped; i < a.count; i += 2 * threads) {
    const uint64 folded = state.high ^ state.low, turn = state.high >> 58;
    const uint64 bits = folded >> turn | folded << (-turn & 63);
    UNROLL for (int half = 0; half < 2; ++half) {
      const float unit = ((uint32)(bits >> 32 * half) >> 8) * 0x1p-24f;
      if (0 <= i + half && i + half < a.count) a.target[i + half] = narrow<T>(unit * (float)a.scale + (float)a.offset);
    }
    state = state * next.times + next.plus;
  }
}
