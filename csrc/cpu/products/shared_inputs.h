// What the products with Input::shared have in common. They read each point's input once, and give
// each sample a bit for every weight row that it must add.
#pragma once

#include "../../philox.h"
#include "part.h"

namespace mcdrop::cpu {
namespace {

struct SharedInputs {
  int width;          // rounded up to whole blocks
  int sample_groups;  // of one point
  float* values;      // [point][unit], times the dropout's rescale
  float* poison;      // [point]: NaN if an input is not finite, else zero
  uint32_t* live;     // [point][word]: the units that are not zero
  Words* chosen;      // [point][word][sample group]: what each sample adds

  SharedInputs(Scratch& scratch, const Plan& plan, const Layer& layer)
      : width(round_up(layer.inputs, kBlockUnits)),
        sample_groups(ceil_div(plan.tiling.samples, kLanes)) {
    const int64_t points = plan.tiling.points;
    values = scratch.team.take<float>(points * width);
    poison = scratch.team.take<float>(points);
    live = scratch.team.take<uint32_t>(points * words());
    chosen = scratch.team.take<Words>(points * words() * sample_groups);
  }

  MCDROP_INLINE int words() const { return width / kWordUnits; }
  MCDROP_INLINE float* values_of(int point) const { return values + int64_t(point) * width; }
  MCDROP_INLINE Words* chosen_at(int point, int word) const {
    return chosen + (int64_t(point) * words() + word) * sample_groups;
  }
};

// Of reading a point and drawing its masks, spread over its samples.
inline float sharing_cost(const Demand& demand) {
  const float masks = mask_cost(demand.layer) * round_up(demand.samples, kLanes);
  return (masks + 8.0f * demand.layer.inputs / kLanes + 80) / demand.samples;
}

// Copies a point's input into `values` as it is, with zeros after it.
void read_point(const Worker& worker, const SharedInputs& inputs, int point) {
  const Job& job = worker.job;
  const int width = job.chain.inputs;
  Floats* vectors = reinterpret_cast<Floats*>(inputs.values_of(point));
  read_elements(job.input_dtype, job.input, (worker.tile.first_point + point) * width, width,
                vectors);
  for (int i = ceil_div(width, kLanes); i < inputs.width / kLanes; ++i) vectors[i] = Floats{};
}

// Rescales a point's values, and fills in its `live` and `poison`.
void scan_point(const Worker& worker, const SharedInputs& inputs, int point) {
  const Chain& chain = worker.job.chain;
  const float rescale = chain.steps[chain.entry.first].value;
  const int words = inputs.words();
  Floats* vectors = reinterpret_cast<Floats*>(inputs.values_of(point));
  Floats poison{};
  for (int word = 0; word < words; ++word) {
    uint32_t live = 0;
    for (int i = 0; i < kWordVectors; ++i, ++vectors) {
      const Floats x = *vectors;
      live |= lane_bits(x != 0.0f) << (i * kLanes);
      poison += x * 0.0f;
      *vectors = x * rescale;
    }
    inputs.live[point * words + word] = live;
  }
  inputs.poison[point] = lane_sum(poison);
}

// The masks of kLanes samples of one point.
class PointMasks {
 public:
  MCDROP_INLINE PointMasks(const Worker& worker, const SharedInputs& inputs, int point,
                           int sample_group)
      : seed_(worker.seed),
        site_(worker.job.chain.steps[worker.job.chain.entry.first].site),
        width_(worker.job.chain.inputs),
        live_(inputs.live + point * inputs.words()) {
    const auto first = worker.job.identity(worker.tile.first_point + point,
                                           worker.tile.first_sample + sample_group * kLanes);
    who_ = {lane_numbers(EachLane{}) + first.sample, splat(first.row), splat(first.position)};
  }

  MCDROP_INLINE uint32_t live(int word) const { return live_[word]; }
  // The live units that each sample keeps.
  MCDROP_INLINE Words kept(int word) const {
    return live_[word] == 0 ? Words{}
                            : keep_bits<Math>(seed_, site_, who_, width_, word, splat(live_[word]));
  }

 private:
  const RoundKeys& seed_;
  Site site_;
  int width_;
  const uint32_t* live_;
  Identity<Words> who_;
};

// Shares out prepare(point) among the team, and then choose(point, sample_group).
template <class Prepare, class Choose>
MCDROP_INLINE void prepare_tile(const Worker& worker, Prepare prepare, Choose choose) {
  const int points = worker.tile.points, groups = ceil_div(worker.tile.samples, kLanes);
  worker.team.each_small(points, prepare);
  worker.team.each_small(points * groups, [&](int item) { choose(item / groups, item % groups); });
}

// Where a sample's total starts. Skipping a dropped NaN would hide it, so it enters here.
template <int Vectors>
MCDROP_INLINE void poisoned_bias(const Part& part, const SharedInputs& inputs, int point,
                                 Floats* to) {
  for (int i = 0; i < Vectors; ++i) to[i] = part.bias[i] + inputs.poison[point];
}

}  // namespace
}  // namespace mcdrop::cpu
