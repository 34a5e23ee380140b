// Lets one definition serve nvcc and every host instruction set.
#pragma once

#include <cstdint>

// Always inlined, because an out-of-line copy could be the AVX-512 one, and the linker would hand
// it to every caller.
#ifdef __CUDACC__
#define MCDROP_INLINE __host__ __device__ __forceinline__
#define MCDROP_DEVICE __device__ __forceinline__
#elif defined(MCDROP_EMULATED)
#define MCDROP_INLINE inline
#define MCDROP_DEVICE inline
#else
#define MCDROP_INLINE inline __attribute__((always_inline))
#define MCDROP_DEVICE MCDROP_INLINE
#endif

#define MCDROP_PRAGMA(text) _Pragma(#text)
#if defined(__CUDA_ARCH__)
#define MCDROP_UNROLL _Pragma("unroll")
#define MCDROP_UNROLL_BY(count) MCDROP_PRAGMA(unroll count)
#elif defined(__CUDACC__) || defined(MCDROP_EMULATED)
#define MCDROP_UNROLL
#define MCDROP_UNROLL_BY(count)
#elif defined(__clang__)
#define MCDROP_UNROLL _Pragma("unroll")
#define MCDROP_UNROLL_BY(count) MCDROP_PRAGMA(unroll count)
#else
#define MCDROP_UNROLL _Pragma("GCC unroll 32")
#define MCDROP_UNROLL_BY(count) MCDROP_PRAGMA(GCC unroll count)
#endif

namespace mcdrop {

template <class T>
MCDROP_INLINE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MCDROP_INLINE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

template <class T>
MCDROP_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
MCDROP_INLINE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

// The size of each part, when `total` is cut evenly into parts of at most `largest`.
MCDROP_INLINE int even_part(int64_t total, int64_t largest) {
  return int(ceil_div(total, ceil_div(total, largest)));
}

}  // namespace mcdrop
