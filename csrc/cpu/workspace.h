// Where a tile's data lives, and the state of one thread as it works through tiles.
#pragma once

#include "../chain.h"
#include "../moments.h"
#include "plan.h"
#include "round_keys.h"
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

// What a team shares.
struct TileMemory {
  Activations buffers[2];
  Activations remembered;      // by the last fork
  char* scratch;               // for the product at work
  Floats* entropies;           // [group]: of each instance's softmax
  Summary<Floats>* summaries;  // [vector of outputs], while a tile in a relay awaits its turn

  TileMemory(Arena& arena, const Job& job, const Plan& plan, int64_t scratch_bytes)
      : buffers{{arena, buffer_width(job, plan, 0), plan.groups},
                {arena, buffer_width(job, plan, 1), plan.groups}},
        remembered(arena, round_up(job.chain.fork_width, kBlockUnits), plan.groups),
        scratch(arena.take<char>(scratch_bytes)),
        entropies(arena.take<Floats>(plan.groups)),
        summaries(arena.take<Summary<Floats>>(plan.relay * ceil_div(job.chain.outputs(), kLanes))) {
  }
};

// What each thread has to itself.
struct ThreadMemory {
  Floats* panel;                // [input][vector of outputs]: weights, transposed, and a spare row
  char* scratch;                // for the product at work
  Floats* totals;               // [instance][vector of outputs]
  Identity<Words>* identities;  // [group]

  ThreadMemory(Arena& arena, const Plan& plan, int64_t scratch_bytes)
      : panel(arena.take<Floats>((kBlockUnits + 1) * kPanelVectors)),
        scratch(arena.take<char>(scratch_bytes)),
        totals(arena.take<Floats>(plan.groups * kLanes * kPanelVectors)),
        identities(arena.take<Identity<Words>>(plan.groups)) {}
};

// One thread's view of the tile that it is working on.
struct Worker {
  const Job& job;
  const Plan& plan;
  RoundKeys seed;
  Team team;
  TileMemory shared;
  ThreadMemory own;
  Tile tile;

  MCDROP_INLINE int groups() const { return ceil_div(tile.instances(), kLanes); }
  MCDROP_INLINE Range instances(Range groups) const {
    return {groups.first * kLanes, least(groups.last * kLanes, tile.instances())};
  }

  // Calls body(lane, row) with each lane's row of an operand, as Job::row_of numbers them. Spare
  // lanes get rows of the last point.
  template <class Body>
  MCDROP_INLINE void each_row(int group, bool sampled, Body body) const {
    int point = group * kLanes / tile.samples, sample = group * kLanes % tile.samples;
    for (int lane = 0; lane < kLanes; ++lane) {
      body(lane, job.row_of(sampled, tile.first_point + point, tile.first_sample + sample));
      if (++sample == tile.samples) sample = 0, point += point + 1 < tile.points;
    }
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
