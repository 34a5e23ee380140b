// Turns a caller's description of a recurrence or an attention into its job, refusing what the
// kernels cannot index.
#pragma once

#include <array>
#include <optional>

#include "cpu/sequences.h"
#include "request.h"

namespace mcdrop {

// An address and the strides of all axes but the last. Nothing stands for a missing tensor.
template <int Axes>
using StridedRequest = std::optional<std::pair<Address, std::array<int64_t, Axes>>>;

// In the order of its enumeration.
constexpr std::string_view kCellNames[] = {"lstm", "gru", "rnn_tanh", "rnn_relu"};

template <class Element, int Axes, class Request>
void assign(cpu::Strided<Element, Axes>& tensor, const Request& request) {
  if (!request) return;
  tensor.data = reinterpret_cast<Element*>(request->first);
  for (int axis = 0; axis < Axes; ++axis) tensor.strides[axis] = request->second[axis];
}

inline int checked_width(const char* what, int64_t width) {
  require_within(what, width, 1, kMaxWidth);
  return int(width);
}

inline cpu::Dropout make_dropout(int64_t site, double rate, int64_t seed, int64_t first_sample,
                                 int64_t row_offset, bool shared_masks) {
  require_within("the first sample", first_sample, 0, kMaxSamples);
  require_within("row_offset", row_offset, 0, kCounterValues - 1);
  return {make_site(site, rate), uint64_t(seed), uint32_t(first_sample), uint32_t(row_offset),
          shared_masks};
}

// `weights` are weight_ih, weight_hh, bias_ih and bias_hh, with zero for a missing one.
inline cpu::Recurrence make_recurrence(std::string_view cell, bool reverse, int64_t samples,
                                       int64_t rows, int64_t steps, int64_t inputs, int64_t width,
                                       StridedRequest<3> input, std::array<Address, 4> weights,
                                       std::array<StridedRequest<2>, 2> initial,
                                       std::array<StridedRequest<2>, 2> final,
                                       StridedRequest<3> output, StridedRequest<2> places,
                                       const std::optional<cpu::Dropout>& dropout) {
  require_within("samples", samples, 1, kMaxSamples);
  require_within("the number of rows", rows, 1, kCounterValues);
  require_within("the number of steps", steps, 1, kCounterValues);
  cpu::Recurrence job{};
  job.cell = cpu::Cell(index_of("cell", cell, kCellNames));
  job.reverse = reverse;
  job.samples = samples, job.rows = rows, job.steps = steps;
  job.inputs = weights[0] ? checked_width("the input's width", inputs) : 0;
  job.width = checked_width("the hidden width", width);
  const auto weight = [&](int index) { return reinterpret_cast<const float*>(weights[index]); };
  job.weight_ih = weight(0), job.weight_hh = weight(1);
  job.bias_ih = weight(2), job.bias_hh = weight(3);
  assign(job.input, input);
  assign(job.output, output);
  if (dropout) {
    if (!places || !job.weight_ih || (samples > 1 && job.input.strides[0] != 0)) {
      throw std::invalid_argument(
          "a recurrence's dropout needs places, weight_ih, and an input that all samples share");
    }
    assign(job.places, places);
    job.dropout = *dropout;
  }
  for (int state = 0; state < 2; ++state) {
    assign(job.initial[state], initial[state]);
    assign(job.final[state], final[state]);
  }
  return job;
}

// `batch` is the samples, the rows and the heads.
inline cpu::Attention make_attention(std::array<int64_t, 3> batch, int64_t queries, int64_t keys,
                                     int64_t key_width, int64_t value_width, double scale,
                                     StridedRequest<4> query, StridedRequest<4> key,
                                     StridedRequest<4> bias, StridedRequest<4> value,
                                     StridedRequest<4> output, StridedRequest<4> places,
                                     const cpu::Dropout& dropout) {
  for (const int64_t size : batch) require_within("an axis of the batch", size, 1, kCounterValues);
  cpu::Attention job{};
  job.samples = batch[0], job.rows = batch[1], job.heads = batch[2];
  job.queries = checked_width("the number of queries", queries);
  job.keys = checked_width("the number of keys", keys);
  job.key_width = query ? checked_width("a key's width", key_width) : 0;
  job.value_width = checked_width("a value's width", value_width);
  job.scale = float(scale);
  assign(job.query, query);
  assign(job.key, key);
  assign(job.bias, bias);
  assign(job.value, value);
  assign(job.output, output);
  assign(job.places, places);
  job.dropout = dropout;
  return job;
}

}  // namespace mcdrop
