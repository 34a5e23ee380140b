// Max pooling of float32 volumes with their channels last. An image is a volume of depth one.
#pragma once

#include <cstdint>

#include "portable.h"

namespace mcdrop {

// Output `i` takes inputs i * stride - padding + tap * dilation, for each tap that is in range.
struct PoolingAxis {
  int64_t inputs, outputs, taps, stride, padding, dilation;

  // Calls body(index) for each input of that output.
  template <class Body>
  MCDROP_INLINE void each_input(int64_t output, Body body) const {
    int64_t index = output * stride - padding;
    for (int64_t tap = 0; tap < taps; ++tap, index += dilation) {
      if (index >= 0 && index < inputs) body(index);
    }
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
