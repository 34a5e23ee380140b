// The `Math` of the shared headers, on vectors. The polynomials are minimax fits, within about one
// float32 rounding of their functions. NaN goes through all of them.
#pragma once

#include "vector.h"

namespace mcdrop::cpu {
namespace {

struct Math {
  using Real = Floats;
  using Word = Words;

  static MCDROP_INLINE bool any(Words words) { return any_bit(words); }

  // With the middle two of every four lanes swapped, which saves `multiply` a shuffle.
  static MCDROP_INLINE Words reordered(Words words) { return shuffle<swap_middle>(words, words); }

  static MCDROP_INLINE void multiply(Words a, uint32_t b, Words& high, Words& low) {
    const Words even = multiply_even(a, b), odd = multiply_even(Words(Longs(a) >> 32), b);
    high = computed(halves_of<1>(even, odd));
    low = computed(halves_of<0>(even, odd));
  }

  static MCDROP_INLINE Floats sqrt(Floats x) {
    for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
    return x;
  }

  static MCDROP_INLINE Floats inverse_sqrt(Floats x) { return 1.0f / sqrt(x); }

  // The largest that is at most |x|: zero for a subnormal, and infinity for NaN.
  static MCDROP_INLINE Floats power_of_two(Floats x) { return Floats(Words(x) & 0x7F800000u); }
  static MCDROP_INLINE Floats invert_power_of_two(Floats x) {
    return Floats(0x7F000000u - Words(x));
  }

  static MCDROP_INLINE Floats exp(Floats x) {
    const Exponential e = exponential(x);
    return e.power * e.excess + e.power;
  }

  static MCDROP_INLINE Floats expm1(Floats x) {
    const Exponential e = exponential(x);
    return e.power * e.excess + (e.power - 1.0f);
  }

  static MCDROP_INLINE Floats tanh(Floats x) {
    const Words sign = Words(x) & kSign;
    const Floats e = expm1(2.0f * Floats(Words(x) | kSign));
    return Floats((Words(e / (e + 2.0f)) & ~kSign) | sign);
  }

  static MCDROP_INLINE Floats erfc(Floats x) {
    const Floats t = 1.0f / (1.0f + 0.5f * Floats(Words(x) & ~kSign));
    const Floats tail = t * exp(-x * x) *
                        horner(t, -0.0332279578f, 0.246993586f, -0.671556652f, 0.723991752f,
                               -0.167699739f, 0.354190499f, 0.26393041f, 0.283378124f);
    return x < Floats{} ? 2.0f - tail : tail;
  }

  // For positive normal numbers. With x = 2^n m and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
  static MCDROP_INLINE Floats log(Floats x) {
    const Ints n = Ints(Words(x) - Words(splat(0.707106781f))) >> 23;
    const Floats m = Floats(Words(x) - (Words(n) << 23));
    const Floats s = (m - 1.0f) / (m + 1.0f);
    return __builtin_convertvector(n, Floats) * 0.693147181f + (x - x) +
           s * horner(s * s, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f);
  }

  // For x from 0 to 1.
  static MCDROP_INLINE Floats log1p(Floats x) {
    return x + x * x *
                   horner(x, 0.00536481073f, -0.03006574f, 0.0792044543f, -0.137537958f,
                          0.19153652f, -0.24857163f, 0.333213225f, -0.49999648f);
  }

 private:
  static constexpr uint32_t kSign = 0x80000000u;

  static constexpr int swap_middle(int lane) { return lane + (lane % 4 == 1) - (lane % 4 == 2); }

  // Coefficients from the highest power down.
  template <class... Rest>
  static MCDROP_INLINE Floats horner(Floats x, float first, Rest... rest) {
    Floats sum = splat(first);
    ((sum = sum * x + rest), ...);
    return sum;
  }

  // e^x = power * (1 + excess), where power is 2^n, or 0 below e^-87.7. It saturates at e^88.
  struct Exponential {
    Floats power, excess;
  };

  static MCDROP_INLINE Exponential exponential(Floats x) {
    x = at_most(at_least(x, splat(-88.0f)), splat(88.0f));
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits with its bias.
    constexpr float kRound = 12582912.0f + 127.0f;
    const Floats biased = x * 1.44269504f + kRound, n = biased - kRound;
    // log 2 in two parts, the first short enough that n times it is exact.
    const Floats r = (x - n * 0.693145752f) - n * 1.42860677e-6f;
    const Floats curve =
        horner(r, 0.00138825318f, 0.00836652331f, 0.0416672006f, 0.166665435f, 0.49999997f);
    return {Floats(Words(biased) << 23), r * r * curve + r};
  }
};

}  // namespace
}  // namespace mcdrop::cpu
