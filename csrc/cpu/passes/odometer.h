// The indices of consecutive elements of an array, one in each lane, without dividing.
#pragma once

#include "../vector.h"

namespace mcdrop::cpu {
namespace {

// Axis 0 moves fastest. No size is above 2^32, and the last index may run past its own.
template <int Axes>
class Odometer {
 public:
  MCDROP_INLINE Odometer(const int64_t (&sizes)[Axes], int64_t first) {
    Words lanes = lane_numbers(EachLane{}), offsets[Axes];
    int64_t step = kLanes;
    for (int axis = 0; axis < Axes; ++axis) {
      const int64_t size = axis + 1 < Axes ? sizes[axis] : int64_t{1} << 32;
      const uint32_t small = uint32_t(least<int64_t>(size, kLanes));
      last_[axis] = uint32_t(size - 1);
      at_[axis] = splat(uint32_t(first % size));
      step_[axis] = splat(uint32_t(step % size));
      offsets[axis] = lanes % small;
      first /= size, step /= size, lanes /= small;
    }
    add(offsets);
  }

  MCDROP_INLINE Words operator[](int axis) const { return at_[axis]; }

  // To the next kLanes elements.
  MCDROP_INLINE void advance() { add(step_); }

 private:
  MCDROP_INLINE void add(const Words (&digits)[Axes]) {
    Words carry{};
    MCDROP_UNROLL
    for (int axis = 0; axis < Axes; ++axis) {
      const Words step = digits[axis] + carry;
      const Words wraps = Words(step > last_[axis] - at_[axis]);
      at_[axis] += step - (wraps & (last_[axis] + 1));
      carry = -wraps;
    }
  }

  Words at_[Axes], step_[Axes];
  uint32_t last_[Axes];
};

}  // namespace
}  // namespace mcdrop::cpu
