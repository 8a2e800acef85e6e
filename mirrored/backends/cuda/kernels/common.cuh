// Element types and memory access. No toolkit header is included, which keeps NVRTC quick.
// Every kernel takes one struct of 8-byte fields, and then its stream's scratch memory.

typedef unsigned char uint8;
typedef signed char int8;
typedef unsigned short uint16;
typedef short int16;
typedef unsigned int uint32;
typedef int int32;
typedef long long int64;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };

#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define UNROLL _Pragma("unroll")

// 16-bit floats are only a storage format. In registers they are float32.
template <class T> struct Widened { typedef T type; };
template <> struct Widened<float16> { typedef float type; };
template <> struct Widened<bfloat16> { typedef float type; };
template <class T> using Wide = typename Widened<T>::type;

template <class T> INLINE T widen(T x) { return x; }
INLINE float widen(bfloat16 x) { return __uint_as_float((uint32)x.bits << 16); }
INLINE float widen(float16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

template <class T> INLINE T narrow(Wide<T> x) { return x; }
template <> INLINE float16 narrow<float16>(float x) {
  float16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}
template <> INLINE bfloat16 narrow<bfloat16>(float x) {
  bfloat16 y;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
#else
  uint32 bits = __float_as_uint(x);
  y.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return y;
}

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T items[N]; };

template <int N, class T> INLINE Pack<T, N> fetch(const T* from) { return *reinterpret_cast<const Pack<T, N>*>(from); }
template <int N, class T> INLINE void put(T* to, const Pack<T, N>& pack) { *reinterpret_cast<Pack<T, N>*>(to) = pack; }

template <int N, class T, class I> INLINE Pack<T, N> fetch(const T* from, I stride) {
  Pack<T, N> pack;
  UNROLL for (int v = 0; v < N; ++v) pack.items[v] = from[v * stride];
  return pack;
}

template <int N, class T, class I> INLINE void put(T* to, const Pack<T, N>& pack, I stride) {
  UNROLL for (int v = 0; v < N; ++v) to[v * stride] = pack.items[v];
}

template <class T, int N> INLINE void load(Wide<T> (&values)[N], const T* from) {
  const Pack<T, N> pack = fetch<N>(from);
  UNROLL for (int v = 0; v < N; ++v) values[v] = widen(pack.items[v]);
}

template <class T, int N> INLINE void store(T* to, const Wide<T> (&values)[N]) {
  Pack<T, N> pack;
  UNROLL for (int v = 0; v < N; ++v) pack.items[v] = narrow<T>(values[v]);
  put(to, pack);
}

// The block's dynamic shared memory, of the launch's `shared_bytes`.
INLINE char* dynamic_shared() {
  extern __shared__ __align__(128) char dynamic_bytes[];
  return dynamic_bytes;
}

INLINE float infinity() { return __int_as_float(0x7f800000); }
INLINE int64 thread_index() { return (int64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE int64 clip(int64 index, int64 size) { return index < 0 ? 0 : index < size ? index : size - 1; }

// Takes the last digit off a number in a mixed radix. 32-bit division is several times quicker.
INLINE int peel(int64& index, int64 size) {
  const int64 rest = index >> 32 ? index / size : (uint32)index / (uint32)size;
  const int digit = index - rest * size;
  index = rest;
  return digit;
}
