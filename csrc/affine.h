// A normalisation's map of one unit, for both devices.
#pragma once

#include "chain.h"

namespace mcdrop {

template <class Real>
struct Scaling {
  Real centre, scale, shift;
};

template <class Real, class Factor>
MCDROP_INLINE Real scaled(Real x, const Scaling<Factor>& by) {
  return (x - by.centre) * by.scale + by.shift;
}

// `read(array)` gives the unit's entry.
template <class Math, class Read, class Real = typename Math::Real>
MCDROP_DEVICE Scaling<Real> scaling_of(const Affine& affine, float epsilon, Read read) {
  const Real zero{};
  Scaling<Real> scaling{zero, affine.weight ? read(affine.weight) : zero + 1.0f,
                        affine.bias ? read(affine.bias) : zero};
  if (affine.mean) {
    scaling.centre = read(affine.mean);
    scaling.scale *= Math::inverse_sqrt(read(affine.variance) + epsilon);
  }
  return scaling;
}

// Passes NaN on.
template <class Real>
MCDROP_INLINE Real larger(Real a, Real b) {
  return ((b > a) | (b != b)) ? b : a;
}

}  // namespace mcdrop
