// The product of a layer whose instances each have their own input.
#pragma once

#include "panel.h"

namespace mcdrop::cpu {
namespace {

template <int Vectors>
__attribute__((noinline)) void sparse_block(const Part& part, const Activations& from, int first) {
  const Floats* panel = part.worker.own.panel;
  Floats* total = part.worker.own.totals;
  const bool two_words = first + kWordUnits < part.layer.inputs;
  const int last = part.instances.last;
  Lookahead lookahead(part, first + kBlockUnits, part.instances.size());
  for (int group = part.groups.first; group < part.groups.last; ++group) {
    const Floats* block = from.at(group, first);
    const Words low = *from.live_at(group, first / kWordUnits);
    const Words high = two_words ? *from.live_at(group, first / kWordUnits + 1) : Words{};
    const char* next = reinterpret_cast<const char*>(block + kBlockUnits);
    const int lanes = least(kLanes, last - group * kLanes);
    for (int lane = 0; lane < lanes; ++lane, total += Vectors) {
      lookahead.step();
      for (int line = 0; line < 4; ++line) __builtin_prefetch(next + (lane * 4 + line) * 64);
      add_rows<Vectors, kLanes>(low[lane] | uint64_t(high[lane]) << 32,
                                reinterpret_cast<const float*>(block) + lane, panel,
                                first == 0 ? part.bias : total, total);
    }
  }
}

void sparse_product(const Part& part, const Activations& from) {
  for (int first = 0; first < part.layer.inputs; first += kBlockUnits) {
    part.pack(first, least(kBlockUnits, part.layer.inputs - first), part.worker.own.panel);
    with_constant<kPanelVectors>(part.vectors,
                                 [&](auto vectors) { sparse_block<vectors>(part, from, first); });
  }
  part.emit(part.worker.own.totals);
}

constexpr int kDenseGroups = 2, kDenseOutputs = 6;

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
  const int count = least(kBlockUnits, part.layer.inputs - first);
  for (int output = part.outputs.first; output < part.outputs.last;) {
    const int left = least(part.outputs.last, round_up(output + 1, kBlockUnits)) - output;
    const int run = left <= kDenseOutputs ? left : least(kDenseOutputs, (left + 1) / 2);
    const int column = output - part.outputs.first;
    lookahead.step();
    with_constant<kDenseOutputs>(run, [&](auto outputs) {
      dense_block<Groups, outputs>(
          from.at(group, first), count,
          reinterpret_cast<const float*>(part.worker.own.panel) + column, part.vectors * kLanes,
          first == 0 ? reinterpret_cast<const float*>(part.bias) + column : nullptr,
          part.target.buffer.at(group, output));
    });
    output += run;
  }
}

void dense_product(const Part& part, const Activations& from) {
  const int runs =
      ceil_div(part.groups.size(), kDenseGroups) * ceil_div(part.outputs.size(), kDenseOutputs);
  for (int first = 0; first < part.layer.inputs; first += kBlockUnits) {
    part.pack(first, least(kBlockUnits, part.layer.inputs - first), part.worker.own.panel);
    Lookahead lookahead(part, first + kBlockUnits, runs);
    for (int group = part.groups.first; group < part.groups.last; group += kDenseGroups) {
      const Range groups{group, least(group + kDenseGroups, part.groups.last)};
      with_constant<kDenseGroups>(groups.size(), [&](auto count) {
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

// Estimated from the first group.
float live_share(const Activations& from, int width) {
  const int words = least(8, ceil_div(width, kWordUnits));
  int live = 0;
  for (int word = 0; word < words; ++word) {
    const Longs bits = Longs(*from.live_at(0, word));
    for (int i = 0; i < kLanes / 2; ++i) live += __builtin_popcountll(bits[i]);
  }
  return float(live) / (kLanes * least(width, words * kWordUnits));
}

// Whether the layer's input needs its live bits.
inline bool may_skip(const Layer& layer) {
  return layer.is_linear() && sparse_cost(layer, 0.1f) < dense_cost(layer);
}

void multiply(const Worker& worker, const Layer& layer, const Activations& from,
              const Target& target) {
  const bool sparse = may_skip(layer) &&
                      sparse_cost(layer, live_share(from, layer.inputs)) * worker.tile.instances() <
                          dense_cost(layer) * round_up(worker.groups(), kDenseGroups) * kLanes;
  each_part(worker, layer, target, kPanelWords, [&](const Part& part) {
    sparse ? sparse_product(part, from) : dense_product(part, from);
  });
}

}  // namespace
}  // namespace mcdrop::cpu
