// The dots product, for a job with so few instances that reading the weights is most of its time.
// Weight rows stream in as they lie, with no transposing. Lanes are inputs.
#pragma once

#include "part.h"

namespace mcdrop::cpu {
namespace {

// Up to this many instances in a whole job, its weights are not worth transposing.
constexpr int kFewInstances = 12;
constexpr int kDotOutputs = 4, kDotInstances = 3;
// A piece of each weight row stays in L1 while all the instances use it.
constexpr int kDotUnits = 512;

struct DotsWorkspace {
  Floats* rows;  // [instance][vector of inputs], shared by the team
  Floats* sums;  // [instance][kDotOutputs], the thread's own

  DotsWorkspace(Scratch& scratch, const Plan& plan, const Layer& layer) {
    const int64_t instances = plan.tiling.points * plan.tiling.samples;
    rows = scratch.team.take<Floats>(instances * ceil_div(layer.inputs, kLanes));
    sums = scratch.own.take<Floats>(instances * kDotOutputs);
  }
};

// Adds `count` inputs to totals[instance][output]. The inputs are zero up to a whole vector.
// It fetches the next piece of the weight rows `ahead`.
template <class Element, int Instances>
MCDROP_INLINE void add_dots(const char* const (&weights)[kDotOutputs], const Floats* inputs,
                            int stride, int count, Range ahead, Floats* totals) {
  Floats sums[Instances * kDotOutputs] = {};
  const auto add = [&](int unit, int units) __attribute__((always_inline)) {
    MCDROP_UNROLL
    for (int output = 0; output < kDotOutputs; ++output) {
      const Floats weight = load_elements<Element>(weights[output] + unit * sizeof(Element), units);
      MCDROP_UNROLL
      for (int i = 0; i < Instances; ++i) {
        Floats& sum = sums[i * kDotOutputs + output];
        sum = multiply_add(inputs[i * stride], weight, sum);
      }
    }
    ++inputs;
  };
  int unit = 0;
  constexpr int kLineUnits = 64 / sizeof(Element);
  for (; unit + kLineUnits <= count; unit += kLineUnits) {
    MCDROP_UNROLL
    for (int row = 0; row < kDotOutputs; ++row) {
      if (row >= ahead.first && row < ahead.last)
        __builtin_prefetch(weights[row] + (unit + kDotUnits) * sizeof(Element));
    }
    MCDROP_UNROLL
    for (int i = 0; i < kLineUnits; i += kLanes) add(unit + i, kLanes);
  }
  for (; unit + kLanes <= count; unit += kLanes) add(unit, kLanes);
  if (unit < count) add(unit, count - unit);
  MCDROP_UNROLL
  for (int i = 0; i < Instances * kDotOutputs; ++i) totals[i] += sums[i];
}

template <class Element>
void dots_part(const Part& part, const DotsWorkspace& space) {
  const Worker& worker = part.worker;
  const int instances = part.instances.size(), width = part.layer.inputs;
  const int stride = ceil_div(width, kLanes);
  const Floats* inputs = space.rows + part.instances.first * stride;
  Floats *totals = worker.own.totals, *sums = space.sums;
  for (int i = 0; i < instances * part.vectors; ++i) totals[i] = part.bias[i % part.vectors];

  for (int output = part.outputs.first; output < part.outputs.last; output += kDotOutputs) {
    for (int i = 0; i < instances * kDotOutputs; ++i) sums[i] = Floats{};
    for (int first = 0; first < width; first += kDotUnits) {
      const char* weights[kDotOutputs];
      for (int i = 0; i < kDotOutputs; ++i) {
        weights[i] = part.weight(least(output + i, part.outputs.last - 1), first);
      }
      for (int i = 0; i < instances; i += kDotInstances) {
        const Range ahead =
            share(kDotOutputs, ceil_div(instances, kDotInstances), i / kDotInstances);
        with_constant<kDotInstances>(instances - i, [&](auto count) __attribute__((always_inline)) {
          add_dots<Element, count>(weights, inputs + i * stride + first / kLanes, stride,
                                   least(kDotUnits, width - first), ahead, sums + i * kDotOutputs);
        });
      }
    }
    float* to = reinterpret_cast<float*>(totals) + (output - part.outputs.first);
    for (int i = 0; i < instances * kDotOutputs; ++i) {
      to[i / kDotOutputs * part.vectors * kLanes + i % kDotOutputs] += lane_sum(sums[i]);
    }
  }
  part.emit(totals);
}

// Either the best by far or the worst, so it needs no estimate.
float dots_cost(const Demand& demand) {
  return demand.instances <= kFewInstances ? 0 : __builtin_inff();
}

void multiply_dots(const Worker& worker, const Layer& layer, const Activations& from,
                   const Target& target) {
  Scratch scratch(worker);
  const DotsWorkspace space(scratch, worker.plan, layer);
  const int vectors = ceil_div(layer.inputs, kLanes);
  worker.team.each_small(vectors, [&](int vector) {
    const int first = vector * kLanes, units = least(kLanes, layer.inputs - first);
    const Ints inside = Ints(lane_numbers(EachLane{})) < units;
    for (int group = 0; group < worker.groups(); ++group) {
      Floats lanes[kLanes];
      transpose(strided_rows(from.at(group, first), sizeof(Floats), units), kLanes, lanes, 1);
      const Range instances = worker.instances({group, group + 1});
      for (int i = instances.first; i < instances.last; ++i) {
        space.rows[i * vectors + vector] = inside ? lanes[i - instances.first] : Floats{};
      }
    }
  });
  with_element(worker.job.chain.dtype, [&](auto element) {
    each_part(worker, layer, target, kPanelWords,
              [&](const Part& part) { dots_part<decltype(element)>(part, space); });
  });
}

constexpr Product kDots{"dots", Input::own, dots_cost, reserve<DotsWorkspace>, multiply_dots};

}  // namespace
}  // namespace mcdrop::cpu
