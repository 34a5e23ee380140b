// Turns a caller's description of a convolution into its job.
#pragma once

#include <array>

#include "cpu/convolution.h"
#include "request.h"

namespace mcdrop {

// The sizes, with the addresses of the two tables. `strides` are those of a sample, a row and a
// position, each in the input and in the output.
inline cpu::Convolution make_convolution(int64_t rows, int64_t channels, int64_t outputs,
                                         int64_t taps, int64_t lines, int64_t line_length,
                                         Address tap_offsets, Address line_starts,
                                         std::array<std::array<int64_t, 2>, 3> strides) {
  require_within("the number of rows", rows, 1, kCounterValues);
  require_within("the number of channels", channels, 1, kMaxWidth);
  require_within("the number of outputs", outputs, 1, kMaxWidth);
  require_within("the number of taps", taps, 1, kMaxWidth);
  require_within("the number of positions", lines * line_length, 1, INT64_MAX);
  cpu::Convolution job{};
  job.rows = rows;
  job.channels = int(channels);
  job.outputs = int(outputs);
  job.taps = int(taps);
  job.tap_offsets = reinterpret_cast<const int64_t*>(tap_offsets);
  job.line_starts = reinterpret_cast<const cpu::Offsets*>(line_starts);
  job.lines = lines;
  job.line_length = line_length;
  job.sample = {strides[0][0], strides[0][1]};
  job.row = {strides[1][0], strides[1][1]};
  job.position = {strides[2][0], strides[2][1]};
  return job;
}

// `addresses` are those of the input, the output, the weights, the bias and the mask, or zero for
// no mask. `shared` says that all samples have one input.
inline cpu::Convolution bind(cpu::Convolution job, int64_t samples, bool shared,
                             std::array<Address, 5> addresses, double scale) {
  require_within("samples", samples, 1, kMaxSamples);
  job.samples = samples;
  if (shared) job.sample.input = 0;
  job.input = reinterpret_cast<const float*>(addresses[0]);
  job.output = reinterpret_cast<float*>(addresses[1]);
  job.weights = reinterpret_cast<const float*>(addresses[2]);
  job.bias = reinterpret_cast<const float*>(addresses[3]);
  job.keep = reinterpret_cast<const bool*>(addresses[4]);
  job.scale = float(scale);
  return job;
}

}  // namespace mcdrop
