// Turns a caller's description of a stage into a Stage, refusing what the kernels cannot index.
#pragma once

#include <array>

#include "request.h"
#include "stage.h"

namespace mcdrop {

// The fields of a Tile, in order.
using TileRequest = std::array<int64_t, 4>;

// `addresses`, `row_offset`, `first_sample` and `row_indices` are those of `bind`. `strides` are
// the fields of a Strides.
inline Stage make_stage(const Job& sizes, const std::vector<Address>& addresses, Address bias,
                        std::array<int64_t, 2> strides, TileRequest tile, int64_t row_offset,
                        int64_t first_sample, bool samples_first, Address row_indices = 0) {
  const auto [first_point, points, first_own_sample, samples] = tile;
  for (int i = 0; i < sizes.chain.layer_count; ++i) {
    if (sizes.chain.layers[i].kind == LayerKind::normalise) continue;
    throw std::invalid_argument("a stage takes no layers but normalisations");
  }
  require_within("a tile's first point", first_point, 0, sizes.points - 1);
  require_within("a tile's points", points, 1, sizes.points - first_point);
  require_within("a tile's first sample", first_own_sample, 0, sizes.samples - 1);
  require_within("a tile's samples", samples, 1,
                 least<int64_t>(kMaxStageSamples, sizes.samples - first_own_sample));
  require_within("a tile's instances", points * samples, 1,
                 kMaxStageValues / round_up(sizes.chain.inputs, kWordUnits));
  if (samples_first && samples > 1)
    require_within("a tile's points", points, sizes.points, sizes.points);
  return {mcdrop::bind(sizes, addresses, row_offset, first_sample, row_indices),
          {first_point, int(points), int(first_own_sample), int(samples)},
          reinterpret_cast<const void*>(bias),
          {strides[0], strides[1]},
          samples_first};
}

// Only the CPU's steps kernel takes layers, forks and joins, and only the steps kernels take adds.
inline void require_simple(const Stage& stage, int most_adds) {
  const Chain& chain = stage.job.chain;
  require_within("the number of a stage's layers", chain.layer_count, 0, 0);
  require_within("the width of a stage's fork", chain.fork_width, 0, 0);
  require_within("the number of a stage's adds", chain.addend_count, 0, most_adds);
}

}  // namespace mcdrop
