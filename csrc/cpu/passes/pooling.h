// Max pooling, a line of the output at a time: first over the depth and the height, with vectors
// that run along whole lines of the input, and then over the width.
#pragma once

#include "../../pooling.h"
#include "spans.h"
#include "threads.h"

namespace mcdrop::cpu {
namespace {

// `tallest` has room for a line of the input and a vector more.
void pool_line(const Pooling job, int64_t line, float* tallest) {
  const int channels = int(job.channels), length = int(job.width.inputs) * channels;
  const int64_t y = line % job.height.outputs, plane = line / job.height.outputs;
  const int64_t z = plane % job.depth.outputs, example = plane / job.depth.outputs;
  const float* so_far = nullptr;
  job.depth.each_input(z, [&](int64_t depth) {
    job.height.each_input(y, [&](int64_t height) {
      const float* from =
          job.input + ((example * job.depth.inputs + depth) * job.height.inputs + height) * length;
      if (so_far) larger_span(so_far, from, tallest, length);
      so_far = so_far ? tallest : from;
    });
  });
  if (!so_far) {
    for (int i = 0; i < length; ++i) tallest[i] = job.floor;
  } else if (so_far != tallest) {
    __builtin_memcpy(tallest, so_far, length * sizeof(float));
  }
  store(tallest + length, Floats{});

  // A pixel's last vector may run into the next pixels, which then write over it.
  float* to = job.output + line * job.width.outputs * channels;
  const float* const end = to + job.width.outputs * channels;
  const int64_t step = job.width.dilation * channels;
  for (int64_t x = 0; x < job.width.outputs; ++x, to += channels) {
    const auto inputs = job.width.inputs_of(x);
    const auto pool = [&](int first, auto count) __attribute__((always_inline)) {
      constexpr int vectors = decltype(count)::value;
      Floats largest[vectors];
      for (Floats& one : largest) one = splat(job.floor);
      for (int64_t at = inputs.first * channels; at < inputs.end * channels; at += step) {
        for (int i = 0; i < vectors; ++i) {
          largest[i] = larger(largest[i], load(tallest + at + first + i * kLanes));
        }
      }
      for (int i = 0; i < vectors; ++i, first += kLanes) {
        store(to + first, largest[i], vectors > 1 ? kLanes : int(end - (to + first)));
      }
    };
    int first = 0;
    for (; first + 4 * kLanes <= channels; first += 4 * kLanes)
      pool(first, std::integral_constant<int, 4>{});
    for (; first + 2 * kLanes <= channels; first += 2 * kLanes)
      pool(first, std::integral_constant<int, 2>{});
    for (; first < channels; first += kLanes) pool(first, std::integral_constant<int, 1>{});
  }
}

bool max_pool(const Pooling& job, int threads) {
  constexpr int64_t kValuesWorthAThread = 1 << 15;
  const int64_t length = job.width.inputs * job.channels;
  return in_parallel_with_memory(
      job.examples * job.depth.outputs * job.height.outputs,
      ceil_div(kValuesWorthAThread, length * least(job.height.taps, job.height.inputs)), threads,
      [&](Arena& arena) { return arena.take<float>(length + kLanes); },
      [&](float* tallest, int64_t first, int64_t last) {
        for (int64_t line = first; line < last; ++line) pool_line(job, line, tallest);
      });
}

}  // namespace
}  // namespace mcdrop::cpu
