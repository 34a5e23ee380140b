// Turns a caller's description of a pooling into a Pooling, refusing what the kernel cannot index.
#pragma once

#include <array>

#include "pooling.h"
#include "request.h"

namespace mcdrop {

// `axes` has the fields of the depth's, the height's and the width's PoolingAxis.
inline Pooling make_pooling(const std::array<std::array<int64_t, 6>, 3>& axes, int64_t examples,
                            int64_t channels, bool relu, Address input, Address output) {
  const auto axis = [&](int index) {
    const auto [inputs, outputs, taps, stride, padding, dilation] = axes[index];
    for (const int64_t size : {inputs, outputs, taps, stride, dilation}) {
      require_within("a size of a pooling", size, 1, INT32_MAX);
    }
    require_within("a pooling's padding", padding, 0, INT32_MAX);
    return PoolingAxis{inputs, outputs, taps, stride, padding, dilation};
  };
  require_within("the number of examples", examples, 1, INT64_MAX);
  require_within("the number of channels", channels, 1, INT32_MAX);
  require_within("the values in a line of an image",
                 channels * greatest(axis(2).inputs, axis(2).outputs), 1, 1 << 30);
  return {axis(0),
          axis(1),
          axis(2),
          examples,
          channels,
          relu ? 0.0f : -INFINITY,
          reinterpret_cast<const float*>(input),
          reinterpret_cast<float*>(output)};
}

}  // namespace mcdrop
