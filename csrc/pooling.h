// Max pooling of float32 volumes with their channels last. An image is a volume of depth one.
#pragma once

#include <cstdint>

#include "portable.h"

namespace mcdrop {

// Output `i` takes inputs i * stride - padding + tap * dilation, for each tap that is in range.
struct PoolingAxis {
  int64_t inputs, outputs, taps, stride, padding, dilation;

  // Those of an output are `dilation` apart, from `first` and before `end`.
  struct Inputs {
    int64_t first, end;
  };

  MCDROP_INLINE Inputs inputs_of(int64_t output) const {
    const int64_t start = output * stride - padding;
    return {start < 0 ? start + round_up(-start, dilation) : start,
            least(inputs, start + taps * dilation)};
  }

  template <class Body>
  MCDROP_INLINE void each_input(int64_t output, Body body) const {
    const Inputs own = inputs_of(output);
    for (int64_t index = own.first; index < own.end; index += dilation) body(index);
  }
};

struct Pooling {
  PoolingAxis depth, height, width;
  int64_t examples, channels;
  float floor;  // no output is less: minus infinity, or zero for a ReLU
  const float* input;
  float* output;
};

}  // namespace mcdrop
