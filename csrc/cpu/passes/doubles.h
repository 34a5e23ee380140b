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

typedef double WholeDoubles __attribute__((vector_size(2 * MCDROP_VECTOR_BYTES)));

MCDROP_INLINE Wide widened(Floats values) {
  const WholeDoubles whole = __builtin_convertvector(values, WholeDoubles);
  Wide wide;
  __builtin_memcpy(&wide, &whole, sizeof wide);
  return wide;
}

MCDROP_INLINE Floats narrowed(const Wide& wide) {
  WholeDoubles whole;
  __builtin_memcpy(&whole, &wide, sizeof wide);
  return __builtin_convertvector(whole, Floats);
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
