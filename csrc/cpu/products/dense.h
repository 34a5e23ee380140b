// The dense product: register tiles that use every weight. Lanes are instances.
#pragma once

#include "part.h"

namespace mcdrop::cpu {
namespace {

// A register tile has this many sums. A layer with very few outputs fills it with more groups.
constexpr int kDenseSums = 12, kDenseGroups = 2, kMostDenseGroups = 6;

// Adds one block of inputs to a few outputs of neighbouring groups. `bias` starts the totals.
template <int Groups, int Outputs>
MCDROP_INLINE void dense_block(const Floats* inputs, int count, const float* weights, int stride,
                               const float* bias, Floats* totals) {
  Floats sums[Groups * Outputs] = {};
  for (const Floats* end = inputs + count; inputs < end; ++inputs, weights += stride) {
    Floats input[Groups];
    MCDROP_UNROLL
    for (int group = 0; group < Groups; ++group) input[group] = inputs[group * kBlockUnits];
    MCDROP_UNROLL
    for (int i = 0; i < Groups * Outputs; ++i) {
      sums[i] = multiply_add(input[i % Groups], splat(weights[i / Groups]), sums[i]);
    }
  }
  MCDROP_UNROLL
  for (int i = 0; i < Groups * Outputs; ++i) {
    Floats& total = totals[i % Groups * kBlockUnits + i / Groups];
    total = (bias ? splat(bias[i / Groups]) : total) + sums[i];
  }
}

// All of a part's outputs, in runs that stay within one block of the target.
template <int Groups>
__attribute__((noinline)) void dense_groups(const Part& part, const Activations& from, int first,
                                            int group, Lookahead& lookahead) {
  constexpr int kOutputs = kDenseSums / (Groups > kDenseGroups ? kMostDenseGroups : kDenseGroups);
  const int count = least(kBlockUnits, part.layer.inputs - first);
  const char* next = reinterpret_cast<const char*>(from.at(group, first) + Groups * kBlockUnits);
  for (int output = part.outputs.first; output < part.outputs.last;) {
    const int left = least(part.outputs.last, round_up(output + 1, kBlockUnits)) - output;
    const int run = left <= kOutputs ? left : least(kOutputs, (left + 1) / 2);
    const int column = output - part.outputs.first;
    lookahead.step();
    // The inputs of the next groups, over the runs of a whole panel.
    constexpr int kLines =
        ceil_div(kBlockUnits * Groups * kLanes / 16 * kOutputs, kPanelWords * kWordUnits);
    MCDROP_UNROLL
    for (int line = 0; line < kLines; ++line, next += 64) __builtin_prefetch(next, 0, 2);
    with_constant<kOutputs>(run, [&](auto outputs) {
      dense_block<Groups, outputs>(
          from.at(group, first), count,
          reinterpret_cast<const float*>(part.worker.own.panel) + column, part.vectors * kLanes,
          first == 0 ? reinterpret_cast<const float*>(part.bias) + column : nullptr,
          part.target.buffer.at(group, output));
    });
    output += run;
  }
}

void dense_part(const Part& part, const Activations& from) {
  const int together =
      part.outputs.size() * kMostDenseGroups <= kDenseSums ? kMostDenseGroups : kDenseGroups;
  const int runs =
      ceil_div(part.groups.size(), together) * ceil_div(part.outputs.size(), kDenseSums / together);
  for (int first = 0; first < part.layer.inputs; first += kBlockUnits) {
    part.pack(first, least(kBlockUnits, part.layer.inputs - first), part.worker.own.panel);
    Lookahead lookahead(part, first + kBlockUnits, runs);
    for (int group = part.groups.first; group < part.groups.last; group += together) {
      const Range groups{group, least(group + together, part.groups.last)};
      with_constant<kMostDenseGroups>(groups.size(), [&](auto count) {
        dense_groups<count>(part, from, first, group, lookahead);
      });
      if (first + kBlockUnits < part.layer.inputs) continue;
      for (int done = groups.first; done < groups.last; ++done) {
        for (int output = part.outputs.first; output < part.outputs.last; output += kWordUnits) {
          apply_steps(part.worker, part.target, done, output / kWordUnits);
        }
      }
    }
  }
}

inline float register_tiles_cost(const Layer& layer) {
  return layer.inputs * greatest(0.53f * layer.outputs, 0.7f) / kLanes;
}

float dense_cost(const Demand& demand) {
  return copying_cost(demand) + register_tiles_cost(demand.layer);
}

void multiply_dense(const Worker& worker, const Layer& layer, const Activations& from,
                    const Target& target) {
  each_part(worker, layer, target, kPanelWords, [&](const Part& part) { dense_part(part, from); });
}

constexpr Product kDense{"dense", Input::own, dense_cost, nullptr, multiply_dense};

}  // namespace
}  // namespace mcdrop::cpu
