// The library route's two kernels, which run before, between and after cuBLAS's products.
#pragma once

#include "stage_plan.h"
#include "statistics.cuh"
#include "steps.cuh"

namespace mcdrop::cuda {

// Takes the stage's input through its bias and its steps, to write(place, run).
template <class Element, class Write>
MCDROP_DEVICE void apply_stage(const Stage& stage, const Context& context, Write write) {
  const int width = stage.width();
  const auto read = [&](Place place) {
    Run run = load_run(stage.input_row<Element>(place.point, place.instance), place.unit, width);
    if (!stage.bias) return run;
    const Run bias = load_run(static_cast<const Element*>(stage.bias), place.unit, width);
    MCDROP_UNROLL
    for (int i = 0; i < kRunUnits; ++i) run.at[i] += bias.at[i];
    return run;
  };
  apply_steps_to_tile<GridTeam>(context, stage.job.chain.entry, width, read, write);
}

// To a row without padding, which may start anywhere.
template <class Element>
MCDROP_DEVICE void store_in_row(Element* row, int unit, int width, const Run& run) {
  const bool aligned = reinterpret_cast<uintptr_t>(row) % sizeof(Vector<Element, kRunUnits>) == 0;
  if (aligned && unit + kRunUnits <= width) return store_run<Element>(row + unit, run);
  MCDROP_UNROLL
  for (int i = 0; i < kRunUnits; ++i) {
    if (unit + i < width) store(row + unit + i, narrowed<Element>(run.at[i]));
  }
}

// A thread writes only the values that it has read, so the output may be the input.
template <class Element, bool Adds>
MCDROP_DEVICE void run_steps(const Stage& stage) {
  const Sheet no_fork{};  // a context must have one in order to take adds
  apply_stage<Element>(stage, {stage.job, stage.tile, Adds ? &no_fork : nullptr, kDtypeOf<Element>},
                       [&](Place place, const Run& run) {
                         store_in_row(
                             stage.output_row<Element>(stage.row_of(place.point, place.instance)),
                             place.unit, stage.width(), run);
                       });
}

// Needs a cooperative launch.
template <class Element>
MCDROP_DEVICE void run_moments(const Stage& stage, const MomentMemory& memory) {
  apply_stage<Element>(stage, {stage.job, stage.tile}, [&](Place place, const Run& run) {
    store_run<float>(memory.logits.at(place.instance, place.unit), run);
  });
  GridTeam::sync();  // or the statistics could start before the logits are whole
  summarise<GridTeam>({stage.job, stage.tile}, {stage.tile.points, stage.tile.samples},
                      {memory.logits, memory.normalisers, memory.pieces});
}

}  // namespace mcdrop::cuda
