// The layers without weights: normalisation over an instance's units, and maxout.
#pragma once

#include "../affine.h"
#include "elements.cuh"

namespace mcdrop::cuda {

// `Lanes` neighbouring lanes share an instance, whose runs come from read(unit). In two passes.
template <int Lanes, class Read>
MCDROP_DEVICE Scaling<float> normalisation(const Layer& layer, Read read) {
  const auto average = [&](auto term) {
    float sum = 0;
    for (int unit = lane_index() % Lanes * kRunUnits; unit < layer.inputs;
         unit += Lanes * kRunUnits) {
      const Run run = read(unit);
      float part = 0;
      MCDROP_UNROLL
      for (int i = 0; i < kRunUnits; ++i) part += unit + i < layer.inputs ? term(run.at[i]) : 0.0f;
      sum += part;
    }
    MCDROP_UNROLL
    for (int distance = 1; distance < Lanes; distance *= 2) {
      sum += float_of(shuffle(bits_of(sum), lane_index() ^ distance));
    }
    return sum / float(layer.inputs);
  };
  const float mean = average([](float x) { return x; });
  const float variance = average([&](float x) { return (x - mean) * (x - mean); });
  return {mean, Math::inverse_sqrt(variance + layer.epsilon), 0};
}

MCDROP_DEVICE Run scaled_run(Run run, const Scaling<float>& by) {
  MCDROP_UNROLL
  for (float& value : run.at) value = scaled(value, by);
  return run;
}

// Four outputs from `first`, with inputs from read(unit). Zeros past the last.
template <class Read>
MCDROP_DEVICE Run maxout_run(const Layer& layer, int first, Read read) {
  const int pieces = layer.inputs / layer.outputs;
  Run run{};
  MCDROP_UNROLL_BY(1)
  for (int piece = 0; piece < pieces; ++piece) {
    MCDROP_UNROLL
    for (int i = 0; i < kRunUnits; ++i) {
      if (first + i >= layer.outputs) continue;
      const float value = read((first + i) * pieces + piece);
      run.at[i] = piece == 0 ? value : larger(run.at[i], value);
    }
  }
  return run;
}

}  // namespace mcdrop::cuda
