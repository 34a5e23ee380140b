// The vector types, and the few operations that need an instruction set's own intrinsics.
//
// Everything under cpu/ that includes this is compiled once per instruction set. It lives in an
// unnamed namespace and uses no std:: templates, so that the linker cannot mix the copies.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
// GCC 12 warns about the undefined values in its own AVX-512 header.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../portable.h"

// Tests set this to 64 to run the AVX-512 logic on a machine without AVX-512.
#ifndef MCDROP_VECTOR_BYTES
#if defined(__AVX512F__)
#define MCDROP_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define MCDROP_VECTOR_BYTES 32
#else
#define MCDROP_VECTOR_BYTES 16
#endif
#endif

#if MCDROP_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define MCDROP_X86(name) _mm512_##name
#define MCDROP_X86_INTEGERS __m512i
#elif MCDROP_VECTOR_BYTES == 32 && defined(__AVX2__)
#define MCDROP_X86(name) _mm256_##name
#define MCDROP_X86_INTEGERS __m256i
#elif MCDROP_VECTOR_BYTES == 16 && defined(__SSE2__)
#define MCDROP_X86(name) _mm_##name
#define MCDROP_X86_INTEGERS __m128i
#endif

namespace mcdrop::cpu {
namespace {

constexpr int kLanes = MCDROP_VECTOR_BYTES / 4;

typedef float Floats __attribute__((vector_size(MCDROP_VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(MCDROP_VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(MCDROP_VECTOR_BYTES)));
typedef uint64_t Longs __attribute__((vector_size(MCDROP_VECTOR_BYTES)));

using EachLane = std::make_integer_sequence<int, kLanes>;

MCDROP_INLINE Floats splat(float value) { return value - Floats{}; }
MCDROP_INLINE Words splat(uint32_t value) { return value + Words{}; }

MCDROP_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7FFFFFFFu); }

template <int... Lane>
MCDROP_INLINE Words lane_numbers(std::integer_sequence<int, Lane...>) {
  return Words{Lane...};
}

// Lane i of the result is lane Pick(i) of a and b laid end to end.
template <int (*Pick)(int), int... Lane>
MCDROP_INLINE Words shuffle(Words a, Words b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick(Lane)...);
#else
  return __builtin_shuffle(a, b, Words{uint32_t(Pick(Lane))...});
#endif
}

template <int (*Pick)(int)>
MCDROP_INLINE Words shuffle(Words a, Words b) {
  return shuffle<Pick>(a, b, EachLane{});
}

// The first `count` values, then zeros.
MCDROP_INLINE Floats load(const float* from, int count = kLanes) {
  Floats values{};
  if (count >= kLanes) {
    __builtin_memcpy(&values, from, sizeof values);
  } else {
    for (int i = 0; i < count; ++i) values[i] = from[i];
  }
  return values;
}

MCDROP_INLINE void store(float* to, Floats values, int count = kLanes) {
  if (count >= kLanes) {
    __builtin_memcpy(to, &values, sizeof values);
  } else {
    MCDROP_UNROLL
    for (int i = 0; i < kLanes - 1; ++i) {
      if (i < count) to[i] = values[i];
    }
  }
}

// Spelled out, since compilers contract a * b + c in some loops and not in others, and the dense
// and sparse products must round alike.
MCDROP_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(MCDROP_X86) && defined(__FMA__)
  return MCDROP_X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// NaN in `x` passes.
MCDROP_INLINE Floats at_least(Floats x, Floats low) {
#ifdef MCDROP_X86  // compilers take a comparison and a blend if `low` is a constant
  return MCDROP_X86(max_ps)(low, x);
#else
  return low > x ? low : x;
#endif
}

MCDROP_INLINE Floats at_most(Floats x, Floats high) {
#ifdef MCDROP_X86
  return MCDROP_X86(min_ps)(high, x);
#else
  return high < x ? high : x;
#endif
}

// Makes the compiler compute the value here. GCC would put it off until its use, and hold both of
// its operands until then.
template <class Vector>
MCDROP_INLINE Vector computed(Vector value) {
#ifdef MCDROP_X86
  asm("" : "+v"(value));
#endif
  return value;
}

// The 64-bit products of the even lanes.
MCDROP_INLINE Words multiply_even(Words a, uint32_t b) {
#ifdef MCDROP_X86
  return Words(MCDROP_X86(mul_epu32)(MCDROP_X86_INTEGERS(a), MCDROP_X86_INTEGERS(splat(b))));
#elif defined(__aarch64__)
  return Words(vmull_n_u32(vmovn_u64(uint64x2_t(a)), b));
#else
  return Words((Longs(a) & 0xFFFFFFFFu) * b);
#endif
}

template <int Half>
constexpr int pick_halves(int lane) {
  return lane / 4 * 4 + lane % 2 * 2 + Half + lane % 4 / 2 * kLanes;
}

// In every 128 bits, the low (0) or high (1) halves of the two 64-bit lanes of a, and then of b.
template <int Half>
MCDROP_INLINE Words halves_of(Words a, Words b) {
#ifdef MCDROP_X86  // compilers take three shuffles of integers for this
  constexpr int kHalves = Half ? 0xDD : 0x88;
  return Words(MCDROP_X86(shuffle_ps)(Floats(a), Floats(b), kHalves));
#else
  return shuffle<pick_halves<Half> >(a, b);
#endif
}

MCDROP_INLINE bool any_bit(Words words) {
#if MCDROP_VECTOR_BYTES == 64 && defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(words), __m512i(words)) != 0;
#elif MCDROP_VECTOR_BYTES == 32 && defined(__AVX2__)
  return !_mm256_testz_si256(__m256i(words), __m256i(words));
#else
  uint64_t all = 0;
  for (int i = 0; i < kLanes / 2; ++i) all |= Longs(words)[i];
  return all != 0;
#endif
}

// Its place, or 64 if there is none.
MCDROP_INLINE int64_t lowest_bit(uint64_t bits) {
#ifdef __BMI__
  return _tzcnt_u64(bits);
#else
  return bits ? __builtin_ctzll(bits) : 64;
#endif
}

// One bit for each lane of a comparison's result.
MCDROP_INLINE uint32_t lane_bits(Ints truth) {
#if MCDROP_VECTOR_BYTES == 64 && defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(truth));
#elif defined(MCDROP_X86)
  return MCDROP_X86(movemask_ps)(Floats(truth));
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= uint32_t(truth[i]) & 1u << i;
  return bits;
#endif
}

// Sixteen bytes from each of rows[0], rows[4], rows[8] and so on, `offset` bytes in.
MCDROP_INLINE Words load_quads(const char* const* rows, int64_t offset) {
#if defined(MCDROP_X86) && MCDROP_VECTOR_BYTES > 16
  const auto quad = [&](int i) {
    return _mm_loadu_ps(reinterpret_cast<const float*>(rows[4 * i] + offset));
  };
#if MCDROP_VECTOR_BYTES == 64
  __m512 quads = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return Words(_mm512_insertf32x4(_mm512_insertf32x4(quads, quad(2), 2), quad(3), 3));
#else
  return Words(_mm256_insertf128_ps(_mm256_castps128_ps256(quad(0)), quad(1), 1));
#endif
#else
  Words quads{};
  for (int i = 0; i < kLanes / 4; ++i) {
    __builtin_memcpy(reinterpret_cast<char*>(&quads) + 16 * i, rows[4 * i] + offset, 16);
  }
  return quads;
#endif
}

MCDROP_INLINE float lane_sum(Floats values) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &values, sizeof values);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// Folds term(0), term(1), ... from `start`. Four running results hide the latency of `combine`, and
// round less than one.
template <class Term, class Combine>
MCDROP_INLINE Floats fold(int count, Term term, Combine combine, Floats start = Floats{}) {
  Floats parts[4] = {start, start, start, start};
  int first = 0;
  for (; first + 4 <= count; first += 4) {
    MCDROP_UNROLL
    for (int i = 0; i < 4; ++i) parts[i] = combine(parts[i], term(first + i));
  }
  for (; first < count; ++first) parts[0] = combine(parts[0], term(first));
  return combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
}

template <class Term>
MCDROP_INLINE Floats sum_of(int count, Term term) {
  return fold(count, term, [](Floats a, Floats b) { return a + b; });
}

// Flushes subnormal results to zero while it lives. Intel cores take about a hundred times as long
// over them, and a confident softmax has many. It is not for the layers or the moments, where it
// would cost outputs near 1e-35 most of their digits.
class FlushSubnormals {
#ifdef __SSE2__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace
}  // namespace mcdrop::cpu
