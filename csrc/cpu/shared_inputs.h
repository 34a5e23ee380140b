// Prepares the first sampled layer: each point's input once, and for each sample a bit for every
// weight row that it must add.
#pragma once

#include "../philox.h"
#include "math.h"
#include "transpose.h"
#include "workspace.h"

namespace mcdrop::cpu {
namespace {

MCDROP_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7FFFFFFFu); }

// Subtracting a huge input from a sum would leave its rounding error behind, so inputs above this
// bound stay out of the base. At least eight inputs reach a quarter of it.
float largest_in_base(const float* values, int width) {
  constexpr int kClasses = 16, kVectors = kClasses / kLanes;
  Floats peaks[kVectors] = {};
  for (int unit = 0; unit < width; unit += kClasses) {
    for (int i = 0; i < kVectors; ++i) {
      const Floats size = magnitude(load(values + unit + i * kLanes));
      peaks[i] = size > peaks[i] ? size : peaks[i];
    }
  }
  Ints reached[kVectors] = {};
  for (int other = 0; other < kClasses; ++other) {
    for (int i = 0; i < kVectors; ++i) {
      reached[i] -= splat(peaks[other / kLanes][other % kLanes]) >= peaks[i];
    }
  }
  float median = 0;
  for (int i = 0; i < kVectors; ++i) {
    const Floats lower = reached[i] >= kClasses / 2 ? peaks[i] : Floats{};
    for (int lane = 0; lane < kLanes; ++lane) median = greatest(median, lower[lane]);
  }
  return 4 * median;
}

void prepare_point(const Worker& worker, int point) {
  const Job& job = worker.job;
  const SharedInputs& inputs = worker.shared.inputs;
  const int width = job.chain.inputs, words = inputs.words();
  float* values = inputs.values + int64_t(point) * inputs.width;
  Floats* vectors = reinterpret_cast<Floats*>(values);
  read_elements(job.input_dtype, job.input, (worker.tile.first_point + point) * width, width,
                vectors);
  for (int i = ceil_div(width, kLanes); i < inputs.width / kLanes; ++i) vectors[i] = Floats{};

  const float bound =
      worker.plan.method == Method::subtract ? largest_in_base(values, inputs.width) : 0;
  const float rescale = job.chain.steps[job.chain.entry.first].value;
  Floats poison{};
  for (int word = 0; word < words; ++word) {
    uint32_t live = 0, base = 0;
    for (int i = 0; i < kWordVectors; ++i, ++vectors) {
      const Floats x = *vectors;
      const Ints in_base = magnitude(x) <= bound;
      live |= lane_bits(x != 0.0f) << (i * kLanes);
      base |= lane_bits(in_base) << (i * kLanes);
      poison += x * 0.0f;
      *vectors = (in_base ? -x : x) * rescale;
    }
    inputs.live[point * words + word] = live;
    inputs.base[point * words + word] = base & live;
  }
  inputs.poison[point] = lane_sum(poison);

  if (worker.plan.method != Method::subsets) return;
  int* order = inputs.order + int64_t(point) * inputs.width;
  int count = 0;
  for (int word = 0; word < words; ++word) {
    for (uint32_t live = inputs.live[point * words + word]; live != 0; live &= live - 1) {
      order[count++] = word * kWordUnits + __builtin_ctz(live);
    }
  }
  inputs.live_count[point] = count;
  // No sample chooses a rank past the count, but the tables are built for whole words of ranks.
  while (count % kWordUnits != 0) order[count++] = 0;
}

// Packs the bits of live units together, so that bit r of the stream is that of the r-th of them.
class Compactor {
 public:
  Compactor(Words* to, int stride) : to_(to), stride_(stride) {}

  MCDROP_INLINE void append(Words bits, uint32_t live) {
    if (live == 0) return;
    const int count = __builtin_popcount(live);
    if (live & (live + 1)) {
      Words packed{};
      for (; live != 0; live &= live - 1) {
        packed = packed >> 1 | (bits >> __builtin_ctz(live)) << 31;
      }
      bits = packed >> (kWordUnits - count);
    }
    pending_ |= bits << filled_;
    filled_ += count;
    if (filled_ < kWordUnits) return;
    *to_ = pending_;
    to_ += stride_;
    filled_ -= kWordUnits;
    pending_ = filled_ ? bits >> (count - filled_) : Words{};
  }

  MCDROP_INLINE void finish() {
    if (filled_) *to_ = pending_;
  }

 private:
  Words pending_{};
  Words* to_;
  int stride_, filled_ = 0;
};

void choose_inputs(const Worker& worker, int point, int sample_group) {
  const Job& job = worker.job;
  const SharedInputs& inputs = worker.shared.inputs;
  const Site site = job.chain.steps[job.chain.entry.first].site;
  const auto first = job.identity(worker.tile.first_point + point,
                                  worker.tile.first_sample + sample_group * kLanes);
  const Identity<Words> who{lane_numbers(EachLane{}) + first.sample, splat(first.row),
                            splat(first.position)};
  const bool compact = worker.plan.method == Method::subsets;
  Compactor compactor(inputs.chosen_at(point, 0) + sample_group, inputs.sample_groups);
  for (int word = 0; word < inputs.words(); ++word) {
    const uint32_t live = inputs.live[point * inputs.words() + word];
    const Words keep = keep_bits<Math>(worker.seed, site, who, job.chain.inputs, word, splat(live));
    if (compact) {
      compactor.append(keep, live);
    } else {
      inputs.chosen_at(point, word)[sample_group] =
          keep ^ inputs.base[point * inputs.words() + word];
    }
  }
  compactor.finish();
}

void prepare_shared_inputs(const Worker& worker) {
  const int points = worker.tile.points, groups = ceil_div(worker.tile.samples, kLanes);
  worker.team.each_small(points, [&](int point) { prepare_point(worker, point); });
  worker.team.each_small(points * groups,
                         [&](int item) { choose_inputs(worker, item / groups, item % groups); });
}

}  // namespace
}  // namespace mcdrop::cpu
