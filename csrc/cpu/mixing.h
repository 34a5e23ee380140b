// The layers without weights: normalisation over an instance's units, and maxout.
#pragma once

#include "steps.h"

namespace mcdrop::cpu {
namespace {

// In two passes, each summed a block at a time.
Scaling<Floats> normalisation(const Layer& layer, const Activations& from, int group) {
  const auto average = [&](auto term) {
    Floats sum{};
    for (int first = 0; first < layer.inputs; first += kBlockUnits) {
      const Floats* block = from.at(group, first);
      sum +=
          sum_of(least(kBlockUnits, layer.inputs - first), [&](int i) { return term(block[i]); });
    }
    return sum / float(layer.inputs);
  };
  const Floats mean = average([](Floats x) { return x; });
  const Floats variance = average([&](Floats x) { return (x - mean) * (x - mean); });
  return {mean, Math::inverse_sqrt(variance + layer.epsilon), Floats{}};
}

void mix(const Worker& worker, const Layer& layer, const Activations& from, const Target& target) {
  const bool normalise = layer.kind == LayerKind::normalise;
  const int pieces = layer.inputs / layer.outputs;
  worker.team.each_small(worker.groups(), [&](int group) {
    const auto scaling = normalise ? normalisation(layer, from, group) : Scaling<Floats>{};
    for (int first = 0; first < layer.outputs; first += kWordUnits) {
      Floats* to = target.buffer.at(group, first);
      const int units = least(kWordUnits, layer.outputs - first);
      if (normalise) {
        const Floats* values = from.at(group, first);
        for (int i = 0; i < units; ++i) to[i] = scaled(values[i], scaling);
      } else {
        for (int i = 0, input = first * pieces; i < units; ++i) {
          to[i] = *from.at(group, input++);
          for (int piece = 1; piece < pieces; ++piece)
            to[i] = larger(to[i], *from.at(group, input++));
        }
      }
      apply_steps(worker, target, group, first / kWordUnits);
    }
  });
}

}  // namespace
}  // namespace mcdrop::cpu
