// Where a tile's data lives, and the state of one thread as it works through tiles.
#pragma once

#include "../chain.h"
#include "../welford.h"
#include "plan.h"
#include "team.h"
#include "vector.h"

namespace mcdrop::cpu {
namespace {

// One layer's values for a tile. A vector holds one unit of a *group* of kLanes instances, so that
// masks, activations and softmax need nothing across lanes.
struct Activations {
  Floats* values;  // [block of 64 units][group][unit]
  Words* live;     // [word of 32 units][group]: a bit for each value that is not zero
  int groups;

  Activations(Arena& arena, int width, int groups)
      : values(arena.take<Floats>(int64_t(width) * groups)),
        live(arena.take<Words>(int64_t(width) / kWordUnits * groups)),
        groups(groups) {}

  MCDROP_INLINE Floats* at(int group, int unit) const {
    return values + (int64_t(unit / kBlockUnits) * groups + group) * kBlockUnits +
           unit % kBlockUnits;
  }
  MCDROP_INLINE Words* live_at(int group, int word) const {
    return live + int64_t(word) * groups + group;
  }
};

// The input of the first sampled layer, which all samples of a point share.
struct SharedInputs {
  int width;          // rounded up to whole blocks
  int sample_groups;  // of one point
  float* values;      // [point][unit], rescaled; negated where the unit is in `base`
  int* order;         // [point][rank]: the live units, for Method::subsets
  int* live_count;    // [point]
  float* poison;      // [point]: NaN if an input is not finite, else zero
  uint32_t* live;     // [point][word]
  uint32_t* base;     // [point][word]: the units in the product that samples subtract from
  Words* chosen;      // [point][word][sample group]: the units (or ranks) that a sample adds

  SharedInputs(Arena& arena, const Job& job, const Plan& plan)
      : width(round_up(job.chain.inputs, kBlockUnits)),
        sample_groups(ceil_div(plan.tiling.samples, kLanes)) {
    const int64_t points = plan.method == Method::expand ? 0 : plan.tiling.points;
    values = arena.take<float>(points * width);
    order = arena.take<int>(plan.method == Method::subsets ? points * width : 0);
    live_count = arena.take<int>(points);
    poison = arena.take<float>(points);
    live = arena.take<uint32_t>(points * words());
    base = arena.take<uint32_t>(points * words());
    chosen = arena.take<Words>(points * words() * sample_groups);
  }

  MCDROP_INLINE int words() const { return width / kWordUnits; }
  MCDROP_INLINE Words* chosen_at(int point, int word) const {
    return chosen + (int64_t(point) * words() + word) * sample_groups;
  }
};

// Of one tile's samples, with units as lanes.
struct Summary {
  Moments<Floats> moments;
  Floats entropy;  // a sigmoid's mean
};

// What a team shares.
struct TileMemory {
  Activations buffers[2];
  SharedInputs inputs;
  Floats* entropies;   // [group]: of each instance's softmax
  Floats* rows;        // [instance][vector of inputs], for a job with few instances
  Summary* summaries;  // [vector of outputs], while a tile in a relay awaits its turn

  TileMemory(Arena& arena, const Job& job, const Plan& plan)
      : buffers{{arena, buffer_width(job, plan.method, 0), plan.groups},
                {arena, buffer_width(job, plan.method, 1), plan.groups}},
        inputs(arena, job, plan),
        entropies(arena.take<Floats>(plan.groups)),
        rows(arena.take<Floats>(plan.few * kFewInstances * ceil_div(job.chain.widest(), kLanes))),
        summaries(arena.take<Summary>(plan.relay * ceil_div(job.chain.outputs(), kLanes))) {}
};

constexpr int kSubsetUnits = 4, kSubsets = 1 << kSubsetUnits;

// What each thread has to itself.
struct ThreadMemory {
  Floats* panel;   // [input][vector of outputs]: weights, transposed
  Floats* strip;   // the same for all inputs and one word of outputs, for Method::subsets
  Floats* totals;  // [instance][vector of outputs], then one such row for each point's base
  Identity<Words>* identities;  // [group]
  int* next_ranks;              // [point], for Method::subsets

  ThreadMemory(Arena& arena, const Job& job, const Plan& plan)
      : panel(arena.take<Floats>(greatest(kBlockUnits * kPanelVectors,
                                          kWordUnits / kSubsetUnits * kSubsets * kWordVectors))),
        strip(arena.take<Floats>(
            plan.method == Method::subsets ? int64_t(job.chain.inputs) * kWordVectors : 0)),
        totals(arena.take<Floats>((plan.groups * kLanes + plan.tiling.points) * kPanelVectors)),
        identities(arena.take<Identity<Words>>(plan.groups)),
        next_ranks(arena.take<int>(plan.tiling.points)) {}
};

struct Worker {
  const Job& job;
  const Plan& plan;
  uint64_t seed;
  Team team;
  TileMemory shared;
  ThreadMemory own;
  Tile tile;

  MCDROP_INLINE int groups() const { return ceil_div(tile.instances(), kLanes); }
  MCDROP_INLINE Range instances(Range groups) const {
    return {groups.first * kLanes, least(groups.last * kLanes, tile.instances())};
  }

  // Calls body(point, samples) for each point that has instances in the range.
  template <class Body>
  MCDROP_INLINE void each_point(Range instances, Body body) const {
    for (int point = instances.first / tile.samples; point * tile.samples < instances.last;
         ++point) {
      const int first = point * tile.samples;
      body(point, Range{greatest(0, instances.first - first),
                        least(tile.samples, instances.last - first)});
    }
  }
};

// Calls `body` with `count`, from 1 to Most, as a constant.
template <int Most, class Body>
MCDROP_INLINE void with_constant(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace
}  // namespace mcdrop::cpu
