// The elementwise primitives that C++ lacks, or has with another meaning than NumPy's.

// NaN wins, so that an overflow is never hidden from the loss scaling.
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}
#endif
template <class T> INLINE T relu(T x) { return maximum(x, T(0)); }
template <class T> INLINE T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }

template <class T> INLINE T truncated_mod(T a, T b) { return b ? a % b : 0; }
INLINE float truncated_mod(float a, float b) { return fmodf(a, b); }
INLINE double truncated_mod(double a, double b) { return fmod(a, b); }

template <class T> INLINE T mod(T a, T b) {
  const T rest = truncated_mod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> INLINE T floor_divide(T a, T b) { return b ? (a - mod(a, b)) / b : 0; }
INLINE float floor_divide(float a, float b) { return b ? rintf((a - mod(a, b)) / b) : a / b; }
INLINE double floor_divide(double a, double b) { return b ? rint((a - mod(a, b)) / b) : a / b; }

template <class T> INLINE T power(T base, T exponent) {
  T result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}
INLINE float power(float a, float b) { return powf(a, b); }
INLINE double power(double a, double b) { return pow(a, b); }

template <class T> INLINE void prefetch(const T* from) { asm volatile("prefetch.global.L2 [%0];" : : "l"(from)); }

// What `fetch` would find in an array that holds 0, 1, 2 ...
template <class T, int N, class I> INLINE Pack<T, N> count_from(I offset, I stride = 1) {
  Pack<T, N> pack;
  UNROLL for (int v = 0; v < N; ++v) pack.items[v] = (T)offset + v * (T)stride;
  return pack;
}

// Kernels on 16-bit floats have time for only some thirty instructions an element, so these use the card's own
// approximations. They are off by about as much as the rounding of their argument causes anyway, and give 0 for a
// result below 1e-38.
INLINE float two_to_the(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE float quick_exp(float x) { return two_to_the(x * 1.44269504f); }
INLINE double quick_exp(double x) { return exp(x); }
INLINE float sigmoid(float x) { return reciprocal(1 + quick_exp(-x)); }
INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// A minimax polynomial for log2(erfc(x)) / x, within 2e-7 of erf. Near 0, where that would cancel, Taylor's series.
INLINE float quick_erf(float x) {
  const float size = fminf(fabsf(x), 4);
  float p = fmaf(1.37771989e-4f, size, -6.98290591e-4f);
  p = fmaf(fmaf(fmaf(p, size, -1.74401386e-3f), size, 2.88363453e-2f), size, -0.1486388f);
  p = fmaf(fmaf(p, size, -0.918402314f), size, -1.62790859f);
  // Both are computed, since a branch would keep a thread from interleaving its elements.
  const float far = copysignf(1 - two_to_the(p * size), x), near = x * fmaf(x * x, -0.376126389f, 1.12837917f);
  return fabsf(x) > 0.05f ? far : near;
}
INLINE double quick_erf(double x) { return erf(x); }

// SplitMix64, entered at any place in its sequence.
INLINE uint64 mix(uint64 z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

INLINE float uniform(uint64 key, uint64 index) {
  return (uint32)(mix(mix(key) + index * 0x9E3779B97F4A7C15ull) >> 40) * (1.0f / (1 << 24));
}
