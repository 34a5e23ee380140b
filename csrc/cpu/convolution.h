// The job and entry point of the convolution kernel, which skips dropped channels. All numbers are
// float32, channels are last in memory, and offsets and strides count elements.
//
// It knows nothing of axes or padding. Outputs come in *lines* of evenly spaced positions, and each
// position sums over *taps*, which lie at fixed offsets from its place in the input.
#pragma once

#include <cstdint>

#include "kernel.h"

namespace mcdrop::cpu {

// Weights come in panels of this many outputs, with zeros past the last.
constexpr int kPanelOutputs = 16;

// One number for the input and one for the output.
struct Offsets {
  int64_t input, output;
};

struct Convolution {
  int64_t samples, rows;
  int channels, outputs, taps;
  const float* input;
  float* output;
  const float* weights;  // [panel][channel][tap][output]
  const float* bias;     // [panel][output]
  const int64_t* tap_offsets;
  const Offsets* line_starts;
  int64_t lines, line_length;
  // From one to the next. If samples have the same input, each channel's share is computed once.
  Offsets sample, row, position;
  const bool* keep;  // [sample][row][channel], or null to keep all
  float scale;       // of the sums
};

using Convolve = Outcome(const Convolution& job, int threads);

// One build of convolution.cpp each.
Convolve baseline_convolution, avx2_convolution, avx512_convolution, neon_convolution;

}  // namespace mcdrop::cpu
