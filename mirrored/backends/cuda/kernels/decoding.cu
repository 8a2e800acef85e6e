// Attention of one query. A block takes one head of one row, and each group of LANES threads takes some of its keys.
// Groups keep a running softmax, and are joined in a fixed order. A masked key and its value are never read.
// If heads are few, the blocks along gridDim.y share one, and the last of them to finish joins their results.

#define V (16 / (int)sizeof(T))
#define GROUPS (THREADS / LANES)

template <class Element> struct Operand { const Element* start; int64 row, key, head; };  // strides
struct Args { Operand<T> q, k, v; Operand<bool> mask; T* y; int64 heads, heads_a_key, keys, size; float64 scale; };
struct alignas(16) Partial { float top, total, sum; };  // a block's result for one column

// What exp(score - from) must be multiplied by to become exp(score - to).
INLINE float rescaling(float from, float to) { return from == -infinity() ? 0 : expf(from - to); }

KERNEL __launch_bounds__(THREADS) decoding_attention(const Args a, char* scratch) {
  const int64 row = blockIdx.x / (int)a.heads, head = blockIdx.x % (int)a.heads;
  const int shared_head = (int)head / (int)a.heads_a_key, group = threadIdx.x / LANES, at = threadIdx.x % LANES * V;
  const bool has_part = at < a.size;
  const T* k = a.k.start + row * a.k.row + shared_head * a.k.head + at;
  const T* v = a.v.start + row * a.v.row + shared_head * a.v.head + at;
  const bool* mask = a.mask.start + row * a.mask.row + head * a.mask.head;
  float query[V] = {}, sums[V] = {}, top = -infinity(), total = 0;
  if (has_part) load(query, a.q.start + row * a.q.row + head * a.q.head + at);

  for (int64 first = blockIdx.y * AHEAD * GROUPS; first < a.keys; first += gridDim.y * AHEAD * GROUPS) {
    bool visible[AHEAD];
    Pack<T, V> keys[AHEAD] = {}, values[AHEAD] = {};
    UNROLL for (int n = 0; n < AHEAD; ++n) {
      const int64 key = first + n * GROUPS + group;
      visible[n] = key < a.keys && mask[key * a.mask.key];
    }
    UNROLL for (int n = 0; n < AHEAD; ++n) {
      const int64 key = first + n * GROUPS + group;
      if (visible[n] && has_part) keys[n] = fetch<V>(k + key * a.k.key), values[n] = fetch<V>(v + key * a.v.key);
    }
    float scores[AHEAD], new_top = top;
    UNROLL for (int n = 0; n < AHEAD; ++n) {
      float product = 0;
      UNROLL for (int i = 0; i < V; ++i) product = fmaf(query[i], widen(keys[n].items[i]), product);
      UNROLL for (int lane = LANES / 2; lane; lane /= 2) product += __shfl_xor_sync(~0u, product, lane);
      scores[n] = visible[n] ? product * (float)a.scale : -infinity();
      new_top = fmaxf(new_top, scores[n]);
    }
    const float shrink = rescaling(top, new_top);
    top = new_top, total *= shrink;
    UNROLL for (int i = 0; i < V; ++i) sums[i] *= shrink;
    UNROLL for (int n = 0; n < AHEAD; ++n) {
      const float weight = rescaling(scores[n], top);
      total += weight;
      UNROLL for (int i = 0; i < V; ++i) sums[i] = fmaf(weight, widen(values[n].items[i]), sums[i]);
    }
  }

  // First the groups of each warp, then the warps.
  UNROLL for (int lane = LANES; lane < 32; lane *= 2) {
    const float new_top = fmaxf(top, __shfl_xor_sync(~0u, top, lane)), shrink = rescaling(top, new_top);
    top = new_top, total *= shrink;
    total += __shfl_xor_sync(~0u, total, lane);
    UNROLL for (int i = 0; i < V; ++i) sums[i] *= shrink, sums[i] += __shfl_xor_sync(~0u, sums[i], lane);
  }
  constexpr int WARPS = THREADS / 32;
  __shared__ float tops[WARPS], totals[WARPS], parts[WARPS][LANES * V];
  if (const int warp = threadIdx.x / 32; threadIdx.x % 32 < LANES) {
    if (!at) tops[warp] = top, totals[warp] = total;
    UNROLL for (int i = 0; i < V; ++i) parts[warp][at + i] = sums[i];
  }
  __syncthreads();
  const int column = threadIdx.x % (LANES * V);
  float sum = total = 0;
  UNROLL for (int warp = 0; warp < WARPS; ++warp) top = fmaxf(top, tops[warp]);
  UNROLL for (int warp = 0; warp < WARPS; ++warp) {
    const float shrink = rescaling(tops[warp], top);
    total += totals[warp] * shrink, sum += parts[warp][column] * shrink;
  }

  if (gridDim.y > 1) {
    Partial* partials = (Partial*)(scratch + COUNTER_BYTES) + (int64)blockIdx.x * gridDim.y * a.size + column;
    if (threadIdx.x < a.size) partials[blockIdx.y * a.size] = {top, total, sum};
    if (!arrives_last(scratch) || threadIdx.x >= a.size) return;
    top = -infinity(), total = sum = 0;
    _Pragma("unroll 8") for (int block = 0; block < gridDim.y; ++block) {
      const Partial other = partials[block * a.size];
      const float new_top = fmaxf(top, other.top), own = rescaling(top, new_top), theirs = rescaling(other.top, new_top);
      top = new_top, total = total * own + other.total * theirs, sum = sum * own + other.sum * theirs;
    }
  }
  if (threadIdx.x < a.size) a.y[blockIdx.x * a.size + threadIdx.x] = narrow<T>(total == 0 ? 0 : sum / total);
}
