// Checks a library's kernel: fills its buffers with random values, and computes some of its results again, one a block.
// Element types are arguments, so that this is compiled only once.

enum Type { HALF, BRAIN, SINGLE, DOUBLE };

struct Array {
  void* values;
  int64 type;

  INLINE float operator[](int64 i) const {
    if (type == HALF) return widen(((const float16*)values)[i]);
    if (type == BRAIN) return widen(((const bfloat16*)values)[i]);
    return type == SINGLE ? ((const float*)values)[i] : ((const double*)values)[i];
  }
  INLINE void set(int64 i, float x) const {
    if (type == HALF) ((float16*)values)[i] = narrow<float16>(x);
    else if (type == BRAIN) ((bfloat16*)values)[i] = narrow<bfloat16>(x);
    else if (type == SINGLE) ((float*)values)[i] = x;
    else ((double*)values)[i] = x;
  }
};

struct Fill { Array to; int64 size, seed, halvings; };

// Odd sixteenths between -1 and 1, which every type holds exactly.
KERNEL fill_randomly(const Fill a, char*) {
  for (int64 i = thread_index(); i < a.size; i += (int64)gridDim.x * blockDim.x)
    a.to.set(i, (2 * (int)(16 * uniform(a.seed, i)) - 15) / (float)(16ll << a.halvings));
}

// This block's index along an axis. Kernels go wrong most often at the ends, so a quarter of the blocks take one.
INLINE int64 sample(int axis, int64 size) {
  const uint64 bits = mix(mix(axis + 1) + blockIdx.x);
  return bits % 4 ? (bits >> 3) % size : (bits >> 2 & 1) * (size - 1);
}

INLINE float block_sum(float x) {
  float sum[1] = {x};
  reduce_row<Sum>(sum);
  return sum[0];
}

// `norm` is the root of the sum of the terms' squares. The slack is for rounding the result and the terms to bfloat16.
INLINE void compare(float got, float wanted, float norm, int32* differs) {
  if (threadIdx.x == 0 && !(fabsf(got - wanted) <= fabsf(wanted) / 128 + norm / 32 + 1e-5f)) *differs = 1;
}

// A product or a convolution has an index `i` into the result and an index `j` to sum over, along each of these.
struct Loop {
  int64 kept, summed;                            // how many values i and j take
  int64 i_step, j_step, offset, divisor, limit;  // `left` is read at (i i_step + j j_step + offset) / divisor
  int64 left, right_i, right_j, result, bias;    // strides
};
struct Contraction { int32* differs; Array left, right, bias, result; int64 relu, count; Loop loops[LOOPS]; };

KERNEL check_contraction(const Contraction a, char*) {
  int64 i[LOOPS], terms = 1, result = 0, bias = 0;
  UNROLL for (int n = 0; n < LOOPS; ++n) {
    if (n >= a.count) break;
    i[n] = sample(n, a.loops[n].kept);
    terms *= a.loops[n].summed;
    result += i[n] * a.loops[n].result;
    bias += i[n] * a.loops[n].bias;
  }
  float sum = 0;
  for (int64 term = threadIdx.x; term < terms; term += blockDim.x) {
    int64 rest = term, left = 0, right = 0;
    bool is_inside = true;
    UNROLL for (int n = 0; n < LOOPS; ++n) {
      if (n >= a.count) break;
      const Loop loop = a.loops[n];
      const int64 j = loop.summed > 1 ? peel(rest, loop.summed) : 0;
      int64 index = i[n] * loop.i_step + j * loop.j_step + loop.offset;
      is_inside &= index >= 0 && (loop.divisor == 1 || peel(index, loop.divisor) == 0) && index < loop.limit;
      left += index * loop.left;
      right += i[n] * loop.right_i + j * loop.right_j;
    }
    if (is_inside) sum += a.left[left] * a.right[right];
  }
  sum = block_sum(sum) + (a.bias.values ? a.bias[bias] : 0);
  compare(a.result[result], a.relu && sum < 0 ? 0 : sum, sqrtf(terms) / 3, a.differs);
}

// A tensor of attention, of which each block looks at one sample of one head.
struct Heads { Array array; int64 batch, time, head; };
struct Attention {
  int32* differs;
  int64 batch, heads, queries, keys, key_size, value_size, causal;
  double scale;
  Heads q, k, v, y, log_total, dy, dq, dk, dv;
};

struct Head {
  const Attention& a;
  int64 batch, head;

  INLINE float at(const Heads& x, int64 time, int64 i) const {
    return x.array[batch * x.batch + time * x.time + head * x.head + i];
  }
  INLINE float dot(const Heads& x, int64 x_time, const Heads& y, int64 y_time, int64 size) const {
    float sum = 0;
    for (int64 i = 0; i < size; ++i) sum += at(x, x_time, i) * at(y, y_time, i);
    return sum;
  }
  // The operands are small enough that this cannot overflow.
  INLINE float weight(int64 query, int64 key, float log_total) const {
    return a.causal && key > query ? 0 : expf((float)a.scale * dot(a.q, query, a.k, key, a.key_size) - log_total);
  }
  INLINE float weight(int64 query, int64 key) const { return weight(query, key, at(a.log_total, query, 0)); }
  INLINE float d_product(int64 query, int64 key) const {
    const float expected = dot(a.dy, query, a.y, query, a.value_size);
    return (float)a.scale * weight(query, key) * (dot(a.dy, query, a.v, key, a.value_size) - expected);
  }
  template <class Term> INLINE void check_sum(float got, int64 count, Term term) const {
    float sum = 0, squares = 0;
    for (int64 n = threadIdx.x; n < count; n += blockDim.x) {
      const float x = term(n);
      sum += x, squares += x * x;
    }
    sum = block_sum(sum);
    compare(got, sum, sqrtf(block_sum(squares)), a.differs);
  }
};

KERNEL check_attention(const Attention a, char*) {
  const Head h = {a, sample(0, a.batch), sample(1, a.heads)};
  const int64 query = sample(2, a.queries), i = sample(3, a.value_size);
  float total = 0;
  for (int64 key = threadIdx.x; key < a.keys; key += blockDim.x) total += h.weight(query, key, 0);
  const float log_total = logf(block_sum(total));
  compare(h.at(a.log_total, query, 0) - log_total, 0, 0.25f, a.differs);
  h.check_sum(h.at(a.y, query, i), a.keys, [&](int64 n) { return h.weight(query, n, log_total) * h.at(a.v, n, i); });
}

// The gradient is a formula in `y` and `log_total`, so those may be random too.
KERNEL check_attention_grad(const Attention a, char*) {
  const Head h = {a, sample(0, a.batch), sample(1, a.heads)};
  const int64 query = sample(2, a.queries), key = sample(3, a.keys);
  const int64 i = sample(4, a.key_size), j = sample(5, a.value_size);
  h.check_sum(h.at(a.dq, query, i), a.keys, [&](int64 n) { return h.d_product(query, n) * h.at(a.k, n, i); });
  h.check_sum(h.at(a.dk, key, i), a.queries, [&](int64 n) { return h.d_product(n, key) * h.at(a.q, n, i); });
  h.check_sum(h.at(a.dv, key, j), a.queries, [&](int64 n) { return h.weight(n, key) * h.at(a.dy, n, j); });
}
