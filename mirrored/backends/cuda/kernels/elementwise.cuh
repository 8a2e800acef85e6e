// The elementwise primitives that C++ lacks, or has with another meaning than NumPy's.

// NaN wins, so that an overflow is never hidden from the loss scaling.
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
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

// SplitMix64, entered at any place in its sequence.
INLINE uint64 mix(uint64 z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

INLINE float uniform(uint64 key, uint64 index) {
  return (uint32)(mix(mix(key) + index * 0x9E3779B97F4A7C15ull) >> 40) * (1.0f / (1 << 24));
}
