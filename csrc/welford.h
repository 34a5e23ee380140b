// Running moments and what is derived from them, for both devices.
#pragma once

#include "portable.h"

namespace mcdrop {

// The caller keeps the count, since many of these share one.
template <class Real>
struct Moments {
  Real mean;
  Real squares;  // the sum of squared deviations from the mean

  // Welford's update. `share` is one over the count, this value included.
  MCDROP_INLINE void add(Real value, float share) {
    const Real deviation = value - mean;
    mean += deviation * share;
    squares += deviation * (value - mean);
  }

  // Chan's rule. At least one count is positive.
  MCDROP_INLINE void merge(float count, const Moments& other, float other_count) {
    const float share = other_count / (count + other_count);
    const Real deviation = other.mean - mean;
    mean += deviation * share;
    squares += other.squares + deviation * (count * share) * deviation;
  }
};

// The mean of `count` values and `more` others, from the first's mean and the others' sum.
template <class Real>
MCDROP_INLINE Real running_mean(Real mean, int count, Real sum, int more) {
  return mean + (sum - mean * float(more)) / float(count + more);
}

template <class Real>
struct Scores {
  Real std, optimistic, pessimistic;
};

// `margin` is z / sqrt(samples).
template <class Math, class Real = typename Math::Real>
MCDROP_DEVICE Scores<Real> scores(const Moments<Real>& moments, float samples, float margin) {
  const Real std = Math::sqrt(moments.squares * (1.0f / samples));
  return {std, moments.mean + margin * std, moments.mean - margin * std};
}

}  // namespace mcdrop
