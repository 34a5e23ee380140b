// Turns a caller's description of a job into a Job, refusing what the kernels cannot index.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "chain.h"

namespace mcdrop {

constexpr int64_t kMaxSamples = int64_t{1} << 30;
constexpr int64_t kCounterValues = int64_t{1} << 32;

using Address = uintptr_t;
// A step's name, value and site. The value is a linear's outputs, a dropout's rate, a norm's
// epsilon, a maxout's pieces, an activation's parameter, or whether an add's tensor is sampled. The
// site is a dropout's number in the mask rule, and other steps ignore it.
using StepRequest = std::tuple<std::string_view, double, int64_t>;

// In the order of their enumerations.
constexpr std::string_view kDtypeNames[] = {"float32", "bfloat16", "float16"};
constexpr std::string_view kOutputNames[] = {"identity", "softmax", "sigmoid"};

// The place of `name` among `names`.
template <class Names>
int index_of(const char* what, std::string_view name, const Names& names) {
  for (size_t i = 0; i < std::size(names); ++i) {
    if (names[i] == name) return int(i);
  }
  std::string known;
  for (const std::string_view other : names) known.append(known.empty() ? "" : ", ").append(other);
  throw std::invalid_argument(std::string(what) + " is '" + std::string(name) +
                              "', but the kernel takes " + known);
}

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

inline Site make_site(int64_t index, double rate) {
  const int64_t threshold = std::llround(rate * kDrawLevels);
  require_within("a dropout's site", index, 0, kCounterValues / 4 - 1);
  require_within("a dropout's rate times 65536", threshold, 1, kDrawLevels - 1);
  return {uint32_t(index), uint32_t(threshold)};
}

inline Chain make_chain(Dtype dtype, int64_t inputs, const std::vector<StepRequest>& steps) {
  require_within("the input's width", inputs, 1, kMaxWidth);
  Chain chain{};
  chain.dtype = dtype;
  chain.inputs = int(inputs);
  Span* span = &chain.entry;
  const auto add_layer = [&](LayerKind kind, int64_t outputs, double epsilon = 0) {
    require_within("the number of layers", chain.layer_count + 1, 0, kMaxLayers);
    require_within("a layer's width", outputs, 1, kMaxWidth);
    Layer& layer = chain.layers[chain.layer_count];
    layer = {nullptr, nullptr,       chain.outputs(), int(outputs), {span->last, span->last},
             kind,    float(epsilon)};
    ++chain.layer_count;
    span = &layer.after;
  };
  const auto add_step = [&](StepKind kind, double value) -> Step& {
    require_within("the number of steps", span->last + 1, 0, kMaxSteps);
    return chain.steps[span->last++] = {kind, {}, 0, 0, {}, float(value)};
  };
  int affines = 0, remembered = 0;
  for (const auto& [name, value, number] : steps) {
    if (name == "linear") {
      add_layer(LayerKind::linear, std::llround(value));
    } else if (name == "maxout") {
      const int64_t pieces = std::llround(value);
      require_within("a maxout's pieces", pieces, 1, chain.outputs());
      require_within("the units that a maxout leaves over", chain.outputs() % pieces, 0, 0);
      add_layer(LayerKind::maxout, chain.outputs() / pieces);
    } else if (name == "layer_norm" || name == "batch_norm") {
      if (name == "layer_norm") add_layer(LayerKind::normalise, chain.outputs(), value);
      require_within("the number of norms", affines + 1, 0, kMaxLayers);
      add_step(StepKind::affine, value).affine = uint8_t(affines++);
    } else if (name == "fork") {
      add_step(StepKind::fork, 0);
      remembered = chain.outputs();
      chain.fork_width = greatest(chain.fork_width, remembered);
    } else if (name == "join") {
      require_within("the width of a join's fork", remembered, chain.outputs(), chain.outputs());
      add_step(StepKind::join, 0);
    } else if (name == "add") {
      require_within("the number of adds", chain.addend_count + 1, 0, kMaxAddends);
      add_step(StepKind::add, 0).addend = uint8_t(chain.addend_count);
      chain.addends[chain.addend_count++].sampled = value != 0;
    } else if (name == "dropout") {
      const Site site = make_site(number, value);
      add_step(StepKind::dropout, double(kDrawLevels) / (kDrawLevels - site.threshold)).site = site;
    } else {
      add_step(StepKind::activation, value).activation = activation_named(name);
    }
  }
  return chain;
}

// A job's sizes, with no addresses yet.
inline Job make_job(std::string_view dtype, int64_t inputs, const std::vector<StepRequest>& steps,
                    int64_t rows, int64_t positions, std::string_view output, int64_t samples,
                    bool shared_masks, double z, bool allow_tf32 = false,
                    bool sampled_input = false) {
  Job job{};
  job.allow_tf32 = allow_tf32;
  job.chain = make_chain(Dtype(index_of("dtype", dtype, kDtypeNames)), inputs, steps);
  job.chain.sampled_input = sampled_input;
  require_within("samples", samples, 1, kMaxSamples);
  require_within("the number of rows", rows, 1, kCounterValues - 1);
  require_within("the number of positions in a row", positions, 1,
                 least(kCounterValues / ceil_div(job.chain.widest(), kWordUnits),
                       (kCounterValues - 1) / rows));
  job.input_dtype = job.chain.dtype;
  job.output = Output(index_of("output", output, kOutputNames));
  job.points = rows * positions;
  job.positions = positions;
  job.samples = int(samples);
  job.shared_masks = shared_masks;
  job.margin = float(z / std::sqrt(double(samples)));
  return job;
}

// `addresses` are the seed's, the input's, the steps' tensors' in order (zero if there is none),
// and the results'. A linear has a weight and a bias, and a norm those, a mean and a variance, and
// an add its values. The results are the six fields of a prediction (the first four for identity),
// or the draws alone.
inline Job bind(Job job, const std::vector<Address>& addresses, int64_t row_offset,
                int64_t first_sample, Address row_indices = 0) {
  require_within("row_offset", row_offset, 0, kCounterValues - job.points / job.positions);
  require_within("the first sample", first_sample, 0, kMaxSamples);
  job.row_offset = uint32_t(row_offset);
  job.sample_offset = uint32_t(first_sample);
  job.row_indices = reinterpret_cast<const uint32_t*>(row_indices);
  size_t taken = 0;
  const auto take = [&](auto*&... targets) {
    require_within("the number of addresses", addresses.size(), taken + sizeof...(targets), 1000);
    ((targets = reinterpret_cast<std::remove_reference_t<decltype(targets)>>(addresses[taken++])),
     ...);
  };
  Chain& chain = job.chain;
  const auto take_for_steps = [&](Span steps) {
    for (int i = steps.first; i < steps.last; ++i) {
      const Step& step = chain.steps[i];
      if (step.kind == StepKind::add) take(chain.addends[step.addend].values);
      if (step.kind != StepKind::affine) continue;
      Affine& affine = chain.affines[step.affine];
      take(affine.weight, affine.bias, affine.mean, affine.variance);
    }
  };
  take(job.seed, job.input);
  take_for_steps(chain.entry);
  for (int i = 0; i < chain.layer_count; ++i) {
    if (chain.layers[i].is_linear()) take(chain.layers[i].weight, chain.layers[i].bias);
    take_for_steps(chain.layers[i].after);
  }
  Results& to = job.results;
  if (taken + 1 == addresses.size()) {
    take(to.draws);
    return job;
  }
  take(to.mean, to.std, to.optimistic, to.pessimistic);
  if (job.output != Output::identity) take(to.entropy, to.information);
  require_within("the number of addresses", addresses.size(), taken, taken);
  return job;
}

// `starts` has the first sample, site and row, and `shape` the numbers of those, of positions in a
// row, and of units.
inline MaskJob make_mask_job(double rate, std::array<int64_t, 3> starts, int64_t site_stride,
                             std::array<int64_t, 5> shape, bool unpacked, Address seed,
                             Address masks, Address row_indices = 0) {
  const auto [first_sample, first_site, first_row] = starts;
  const auto [samples, sites, rows, positions, width] = shape;
  require_within("samples", samples, 1, kMaxSamples);
  require_within("the first sample", first_sample, 0, kMaxSamples);
  require_within("the number of sites", sites, 1, kCounterValues / 4);
  require_within("the sites' stride", site_stride, -kCounterValues / 4, kCounterValues / 4);
  require_within("the number of rows", rows, 1, kCounterValues);
  require_within("row_offset", first_row, 0, kCounterValues - rows);
  require_within("the number of units", width, 1, kCounterValues * kWordUnits);
  require_within("the number of positions in a row", positions, 1,
                 kCounterValues / ceil_div<int64_t>(width, kWordUnits));
  const Site site = make_site(first_site, rate);
  make_site(first_site + (sites - 1) * site_stride, rate);  // checks the last
  return {site,
          uint32_t(site_stride),
          uint32_t(first_sample),
          uint32_t(first_row),
          samples,
          sites,
          rows,
          positions,
          width,
          unpacked,
          reinterpret_cast<const uint64_t*>(seed),
          reinterpret_cast<void*>(masks),
          reinterpret_cast<const uint32_t*>(row_indices)};
}

}  // namespace mcdrop
