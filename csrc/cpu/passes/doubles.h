// A vector of floats as two of float64, for sums that must lose nothing.
#pragma once

#include "../vector.h"

namespace mcdrop::cpu {
namespace {

typedef double Doubles __attribute__((vector_size(MCDROP_VECTOR_BYTES)));

// Compilers take a vector that is wider than a register apart into scalars, so this is a pair.
struct Wide {
  Doubles halves[2];

  MCDROP_INLINE Doubles& operator[](int half) { return halves[half]; }
  MCDROP_INLINE Doubles operator[](int half) const { return halves[half]; }
  MCDROP_INLINE void operator+=(const Wide& other) {
    halves[0] += other[0];
    halves[1] += other[1];
  }
};

// GCC takes the portable conversions through memory, in pieces that then stall the next load.
MCDROP_INLINE Wide widened(Floats values) {
#if defined(MCDROP_X86) && MCDROP_VECTOR_BYTES == 64
  return {{_mm512_cvtps_pd(_mm512_castps512_ps256(values)),
           _mm512_cvtps_pd(_mm512_extractf32x8_ps(values, 1))}};
#elif defined(MCDROP_X86) && MCDROP_VECTOR_BYTES == 32
  return {{_mm256_cvtps_pd(_mm256_castps256_ps128(values)),
           _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1))}};
#else
  Wide wide{};
  MCDROP_UNROLL
  for (int i = 0; i < kLanes; ++i) wide.halves[i / (kLanes / 2)][i % (kLanes / 2)] = values[i];
  return wide;
#endif
}

MCDROP_INLINE Floats narrowed(const Wide& wide) {
#if defined(MCDROP_X86) && MCDROP_VECTOR_BYTES == 64
  const __m512 low = _mm512_castps256_ps512(_mm512_cvtpd_ps(wide[0]));
  return _mm512_insertf32x8(low, _mm512_cvtpd_ps(wide[1]), 1);
#elif defined(MCDROP_X86) && MCDROP_VECTOR_BYTES == 32
  const __m256 low = _mm256_castps128_ps256(_mm256_cvtpd_ps(wide[0]));
  return _mm256_insertf128_ps(low, _mm256_cvtpd_ps(wide[1]), 1);
#else
  Floats values{};
  MCDROP_UNROLL
  for (int i = 0; i < kLanes; ++i) values[i] = float(wide[i / (kLanes / 2)][i % (kLanes / 2)]);
  return values;
#endif
}

MCDROP_INLINE Doubles root(Doubles x) {
  for (int i = 0; i < kLanes / 2; ++i) x[i] = __builtin_sqrt(x[i]);
  return x;
}

MCDROP_INLINE double lane_sum(const Wide& wide) {
  const Doubles both = wide[0] + wide[1];
  double sum = 0;
  for (int i = 0; i < kLanes / 2; ++i) sum += both[i];
  return sum;
}

// The `Carried` of moments.h, for `count` consecutive results.
struct CarriedLanes {
  float *first, *second;
  int count;

  MCDROP_INLINE Wide read() const {
    const Words low = Words(load(first, count)), high = Words(load(second, count));
    return {{Doubles(shuffle<zip<0>>(low, high)), Doubles(shuffle<zip<1>>(low, high))}};
  }

  MCDROP_INLINE void write(const Wide& wide) const {
    store(first, Floats(shuffle<unzip<0>>(Words(wide[0]), Words(wide[1]))), count);
    store(second, Floats(shuffle<unzip<1>>(Words(wide[0]), Words(wide[1]))), count);
  }

  template <int Half>
  static constexpr int zip(int lane) {
    return (Half * kLanes + lane) / 2 + lane % 2 * kLanes;
  }
  template <int Word>
  static constexpr int unzip(int lane) {
    return 2 * lane + Word;
  }
};

}  // namespace
}  // namespace mcdrop::cpu
