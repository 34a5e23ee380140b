// Entropies in nats, for both devices. A sample's entropy comes from its logits, which is cheaper
// and more exact than from its probabilities.
#pragma once

#include "portable.h"

namespace mcdrop {

// -p log p, and 0 at p = 0.
template <class Math, class Real = typename Math::Real>
MCDROP_DEVICE Real entropy_term(Real p) {
  const Real zero{};
  return p <= zero + 1e-37f ? zero : zero - p * Math::log(p);
}

template <class Math, class Real = typename Math::Real>
MCDROP_DEVICE Real binary_entropy(Real p) {
  return entropy_term<Math>(p) + entropy_term<Math>(1.0f - p);
}

// Raises an exponent to where its exp is still zero. A masked logit is minus infinity, and that
// times its probability of zero would be NaN. NaN itself passes.
template <class Real>
MCDROP_INLINE Real finite_exponent(Real exponent) {
  const Real lowest = Real{} - 120.0f;
  return lowest > exponent ? lowest : exponent;
}

template <class Real>
struct Bernoulli {
  Real probability, entropy;
};

// Of the less likely side.
template <class Real>
MCDROP_INLINE Real lesser_log_odds(Real logit) {
  return finite_exponent(logit < Real{} ? logit : -logit);
}

// `odds` is the exponential of that.
template <class Math, class Real = typename Math::Real>
MCDROP_DEVICE Bernoulli<Real> bernoulli(Real logit, Real odds) {
  const Real likely = 1.0f / (1.0f + odds), unlikely = odds * likely;
  return {logit < Real{} ? unlikely : likely,
          Math::log1p(odds) - lesser_log_odds(logit) * unlikely};
}

template <class Math, class Real = typename Math::Real>
MCDROP_DEVICE Bernoulli<Real> bernoulli(Real logit) {
  return bernoulli<Math>(logit, Math::exp(lesser_log_odds(logit)));
}

// The sums that a softmax and its entropy need, over logits less their maximum.
template <class Math, class Real = typename Math::Real>
struct SoftmaxSums {
  Real total{}, weighted{};

  // Returns the class's probability times `total`.
  MCDROP_DEVICE Real add(Real shifted_logit) {
    shifted_logit = finite_exponent(shifted_logit);
    const Real weight = Math::exp(shifted_logit);
    total += weight;
    weighted += weight * shifted_logit;
    return weight;
  }

  MCDROP_DEVICE Real entropy() const { return Math::log(total) - weighted / total; }
};

// The two entropies round differently, so their difference may fall below zero, or miss it when the
// samples all agree (`spread` is then zero).
template <class Real>
MCDROP_INLINE Real mutual_information(Real entropy_of_mean, Real mean_entropy, Real spread) {
  const Real zero{}, gap = entropy_of_mean - mean_entropy;
  return spread == zero ? zero : gap < zero ? zero : gap;
}

}  // namespace mcdrop
