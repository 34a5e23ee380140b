// Turns a caller's description of a job into a Job, refusing what the kernels cannot index.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "chain.h"

namespace mcdrop {

constexpr int64_t kMaxSamples = int64_t{1} << 30;
constexpr int64_t kCounterValues = int64_t{1} << 32;

using Address = uintptr_t;
// "linear", "dropout" with its rate, or an activation with its parameter.
using StepRequest = std::pair<std::string_view, double>;
// Weight, bias or zero, outputs.
using LayerRequest = std::tuple<Address, Address, int64_t>;

inline void require_within(const char* what, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) {
    throw std::invalid_argument(std::string(what) + " is " + std::to_string(value) +
                                ", but the kernel takes " + std::to_string(low) + " to " +
                                std::to_string(high));
  }
}

inline Activation activation_named(std::string_view name) {
#define MCDROP_ENTRY(known, formula) \
  if (name == #known) return Activation::known;
  MCDROP_ACTIVATIONS(MCDROP_ENTRY)
#undef MCDROP_ENTRY
  throw std::invalid_argument("the kernel has no step called " + std::string(name));
}

inline Chain make_chain(int dtype, int64_t inputs, const std::vector<StepRequest>& steps,
                        const std::vector<LayerRequest>& layers) {
  require_within("the dtype's code", dtype, 0, int(Dtype::float16));
  require_within("the input's width", inputs, 1, kMaxWidth);
  require_within("the number of layers", layers.size(), 0, kMaxLayers);
  require_within("the number of steps", steps.size(), layers.size(), kMaxSteps + layers.size());
  Chain chain{};
  chain.dtype = Dtype(dtype);
  chain.inputs = int(inputs);
  Span* span = &chain.entry;
  uint32_t sites = 0;
  for (const auto& [name, value] : steps) {
    if (name == "linear") {
      const auto& [weight, bias, outputs] = layers.at(chain.layer_count);
      require_within("a layer's width", outputs, 1, kMaxWidth);
      Layer& layer = chain.layers[chain.layer_count];
      layer = {reinterpret_cast<const void*>(weight),
               reinterpret_cast<const void*>(bias),
               chain.outputs(),
               int(outputs),
               {span->last, span->last}};
      ++chain.layer_count;
      span = &layer.after;
      continue;
    }
    require_within("the number of steps", span->last + 1, 0, kMaxSteps);
    Step& step = chain.steps[span->last++];
    if (name == "dropout") {
      const int64_t threshold = std::llround(value * kDrawLevels);
      require_within("a dropout's rate times 65536", threshold, 1, kDrawLevels - 1);
      step.site = {sites++, uint32_t(threshold)};
      step.value = float(kDrawLevels) / float(kDrawLevels - threshold);
    } else {
      step.activation = activation_named(name);
      step.value = float(value);
    }
  }
  require_within("the number of weights", layers.size(), chain.layer_count, chain.layer_count);
  return chain;
}

// `results` are the six fields of a prediction (the first four for identity), or the draws alone.
inline Job make_job(int dtype, int64_t inputs, const std::vector<StepRequest>& steps,
                    const std::vector<LayerRequest>& layers, Address input, int64_t rows,
                    int64_t positions, int output, int64_t samples, Address seed,
                    int64_t row_offset, bool shared_masks, double z,
                    const std::vector<Address>& results) {
  const Chain chain = make_chain(dtype, inputs, steps, layers);
  require_within("the output's code", output, 0, int(Output::sigmoid));
  require_within("samples", samples, 1, kMaxSamples);
  require_within("the number of rows", rows, 1, kCounterValues);
  require_within("row_offset", row_offset, 0, kCounterValues - rows);
  require_within(
      "the number of positions in a row", positions, 1,
      least(kCounterValues / ceil_div(chain.widest(), kWordUnits), (int64_t{1} << 40) / rows));
  Job job{};
  job.chain = chain;
  job.input = reinterpret_cast<const void*>(input);
  job.input_dtype = chain.dtype;
  job.output = Output(output);
  job.points = rows * positions;
  job.positions = positions;
  job.samples = int(samples);
  job.row_offset = uint32_t(row_offset);
  job.shared_masks = shared_masks;
  job.margin = float(z / std::sqrt(double(samples)));
  job.seed = reinterpret_cast<const uint64_t*>(seed);
  Results& to = job.results;
  if (results.size() == 1) {
    to.draws = reinterpret_cast<float*>(results[0]);
    return job;
  }
  const int fields = job.output == Output::identity ? 4 : 6;
  require_within("the number of results", results.size(), fields, fields);
  const std::array targets{&to.mean,        &to.std,     &to.optimistic,
                           &to.pessimistic, &to.entropy, &to.information};
  for (int i = 0; i < fields; ++i) *targets[i] = reinterpret_cast<float*>(results[i]);
  return job;
}

}  // namespace mcdrop
