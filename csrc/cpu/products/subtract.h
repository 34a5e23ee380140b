// The subtract product: the full product of a point once, which is its *base*, less the weight rows
// of the inputs that each sample drops. Lanes are outputs.
//
// The inputs in the base are negated, so that the add product's loop does the subtracting.
#pragma once

#include "add.h"

namespace mcdrop::cpu {
namespace {

struct SubtractWorkspace : SharedInputs {
  uint32_t* base;        // [point][word]: the units in the base, shared by the team
  Floats* negated_base;  // [point][vector of outputs], the thread's own

  SubtractWorkspace(Scratch& scratch, const Plan& plan, const Layer& layer)
      : SharedInputs(scratch, plan, layer),
        base(scratch.team.take<uint32_t>(int64_t(plan.tiling.points) * words())),
        negated_base(scratch.own.take<Floats>(plan.tiling.points * kPanelVectors)) {}
};

// Subtracting a huge input from a sum would leave its rounding error behind, so inputs above this
// bound stay out of the base, and are added where they are kept. The bound is four times the median
// of the largest magnitudes in 16 interleaved classes of units, which a few outliers do not move.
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

void choose_base(const SubtractWorkspace& space, int point) {
  const float bound = largest_in_base(space.values_of(point), space.width);
  const int words = space.words();
  Floats* vectors = reinterpret_cast<Floats*>(space.values_of(point));
  for (int word = 0; word < words; ++word) {
    uint32_t base = 0;
    for (int i = 0; i < kWordVectors; ++i, ++vectors) {
      const Floats x = *vectors;
      const Ints in_base = (magnitude(x) <= bound) & (x != 0.0f);
      base |= lane_bits(in_base) << (i * kLanes);
      *vectors = in_base ? -x : x;
    }
    space.base[point * words + word] = base;
  }
}

// A sample chooses the units of the base that it drops, and the others that it keeps.
void choose_differences(const Worker& worker, const SubtractWorkspace& space, int point,
                        int sample_group) {
  const PointMasks masks(worker, space, point, sample_group);
  const uint32_t* base = space.base + point * space.words();
  for (int word = 0; word < space.words(); ++word) {
    space.chosen_at(point, word)[sample_group] = masks.kept(word) ^ base[word];
  }
}

// Nothing can be taken back out of a base that has overflowed, though a sample that drops the cause
// is finite. So such outputs of a point are summed again, from the inputs that each sample keeps.
__attribute__((noinline)) void redo_overflows(const Part& part, const SubtractWorkspace& space,
                                              int point, Range samples, Floats* totals) {
  const float* values = space.values_of(point);
  for (int output = 0; output < part.outputs.size(); ++output) {
    const int vector = output / kLanes, lane = output % kLanes;
    if (__builtin_isfinite(space.negated_base[point * part.vectors + vector][lane])) continue;
    double sums[kMaxTileSamples] = {};
    for (int unit = 0; unit < part.layer.inputs; ++unit) {
      const int word = unit / kWordUnits;
      const uint32_t bit = 1u << unit % kWordUnits, base = space.base[point * space.words() + word];
      const auto* chosen = reinterpret_cast<const uint32_t*>(space.chosen_at(point, word));
      Floats weight{};
      read_elements(part.dtype(), part.weight(part.outputs.first + output, unit), 0, 1, &weight);
      const double term = double(base & bit ? -values[unit] : values[unit]) * weight[0];
      for (int sample = samples.first; sample < samples.last; ++sample) {
        if ((chosen[sample] ^ base) & bit) sums[sample] += term;
      }
    }
    for (int i = 0; i < samples.size(); ++i) {
      totals[i * part.vectors + vector][lane] =
          float(part.bias[vector][lane] + sums[samples.first + i]);
    }
  }
}

void subtract_part(const Part& part, const SubtractWorkspace& space) {
  const Worker& worker = part.worker;
  add_chosen(part, space, [&](int point, int first, auto vectors) __attribute__((always_inline)) {
    const uint32_t* base = space.base + point * space.words() + first / kWordUnits;
    Floats* sum = space.negated_base + point * vectors;
    for (int i = 0; i < vectors && first == 0; ++i) sum[i] = Floats{};
    add_rows<vectors, 1>(base[0] | uint64_t(base[1]) << 32, space.values_of(point) + first,
                         worker.own.panel, sum, sum);
    return first + kBlockUnits < part.layer.inputs ? nullptr : sum;
  });
  Floats* total = worker.own.totals;
  worker.each_point(part.instances, [&](int point, Range samples) {
    const Floats* negated = space.negated_base + point * part.vectors;
    Floats overflow{};
    for (int i = 0; i < part.vectors; ++i) overflow += negated[i] * 0.0f;
    if (any_bit(Words(overflow != overflow)) && space.poison[point] == 0) {
      redo_overflows(part, space, point, samples, total);
    }
    total += samples.size() * part.vectors;
  });
  part.emit(worker.own.totals);
}

float subtract_cost(const Demand& demand) {
  const Layer& layer = demand.layer;
  return sharing_cost(demand) + rows_cost(layer, demand.live * demand.rate) +
         rows_cost(layer, demand.live) / demand.samples + ceil_div(layer.outputs, kLanes);
}

void multiply_by_subtracting(const Worker& worker, const Layer& layer, const Activations&,
                             const Target& target) {
  Scratch scratch(worker);
  const SubtractWorkspace space(scratch, worker.plan, layer);
  prepare_tile(
      worker,
      [&](int point) {
        read_point(worker, space, point);
        choose_base(space, point);
        scan_point(worker, space, point);
      },
      [&](int point, int group) { choose_differences(worker, space, point, group); });
  each_part(worker, layer, target, kPanelWords,
            [&](const Part& part) { subtract_part(part, space); });
}

constexpr Product kSubtract{"subtract", Input::shared, subtract_cost, reserve<SubtractWorkspace>,
                            multiply_by_subtracting};

}  // namespace
}  // namespace mcdrop::cpu
