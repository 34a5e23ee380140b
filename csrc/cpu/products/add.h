// The add product: each sample adds the weight rows of the inputs that it keeps. Lanes are outputs.
#pragma once

#include "shared_inputs.h"

namespace mcdrop::cpu {
namespace {

// With few outputs, a sample's loop is too short to hide its latency or the misprediction at its
// end. So several samples share one, as far as the registers go.
constexpr int samples_together(int vectors) { return greatest(1, least(4, 14 / vectors)); }

// total = start + each sample's chosen rows - excess, for `Count` samples. `start` is null for the
// totals themselves, and `excess` may be null.
template <int Vectors, int Count>
MCDROP_INLINE void add_samples(const uint32_t* low, const uint32_t* high, const float* values,
                               const Floats* panel, const Floats* start, const Floats* excess,
                               Floats* totals) {
  uint64_t bits[Count];
  MCDROP_UNROLL
  for (int i = 0; i < Count; ++i) bits[i] = low[i] | uint64_t(high[i]) << 32;
  Floats sums[Count][Vectors] = {};
  sum_rows<1>(bits, values, panel, sums);
  MCDROP_UNROLL
  for (int sample = 0; sample < Count; ++sample, totals += Vectors) {
    const Floats* from = start ? start : totals;
    if (excess) {
      MCDROP_UNROLL
      for (int i = 0; i < Vectors; ++i) totals[i] = from[i] + sums[sample][i] - excess[i];
    } else {
      MCDROP_UNROLL
      for (int i = 0; i < Vectors; ++i) totals[i] = from[i] + sums[sample][i];
    }
  }
}

// One block of inputs from `first`. It calls also(point, first, vectors) once for each point, and
// takes the vectors that this returns, if any, from the point's totals.
template <int Vectors, class Also>
__attribute__((noinline)) void add_chosen_block(const Part& part, const SharedInputs& inputs,
                                                int first, Also also) {
  constexpr int kTogether = samples_together(Vectors);
  const Worker& worker = part.worker;
  Floats* panel = worker.own.panel;
  const int word = first / kWordUnits;
  Floats* total = worker.own.totals;
  Floats padded[kBlockUnits / kLanes + 1];  // a point's values, and a zero for the spare row
  padded[kBlockUnits / kLanes] = Floats{};
  for (int i = 0; i < Vectors; ++i) panel[kBlockUnits * Vectors + i] = Floats{};
  Lookahead lookahead(part, first + kBlockUnits, ceil_div(part.instances.size(), kTogether));
  worker.each_point(part.instances, [&](int point, Range samples) __attribute__((always_inline)) {
    const float* values = inputs.values_of(point) + first;
    if (kTogether > 1) {
      for (int i = 0; i < kBlockUnits / kLanes; ++i) padded[i] = load(values + i * kLanes);
      values = reinterpret_cast<const float*>(padded);
    }
    const Floats* excess = also(point, first, std::integral_constant<int, Vectors>{});
    Floats bias[Vectors];
    if (first == 0) poisoned_bias<Vectors>(part, inputs, point, bias);
    const Floats* start = first == 0 ? bias : nullptr;
    const auto* low = reinterpret_cast<const uint32_t*>(inputs.chosen_at(point, word));
    const auto* high = reinterpret_cast<const uint32_t*>(inputs.chosen_at(point, word + 1));
    int sample = samples.first;
    const auto add_runs_of = [&](auto count) __attribute__((always_inline)) {
      for (; sample + count <= samples.last; sample += count, total += count * Vectors) {
        lookahead.step();
        add_samples<Vectors, count>(low + sample, high + sample, values, panel, start, excess,
                                    total);
      }
    };
    add_runs_of(std::integral_constant<int, kTogether>{});
    if constexpr (kTogether > 2) add_runs_of(std::integral_constant<int, 2>{});
    if constexpr (kTogether > 1) add_runs_of(std::integral_constant<int, 1>{});
  });
}

// Leaves in the thread's totals the bias plus the rows that each sample has chosen.
template <class Also>
MCDROP_INLINE void add_chosen(const Part& part, const SharedInputs& inputs, Also also) {
  for (int first = 0; first < part.layer.inputs; first += kBlockUnits) {
    part.pack(first, least(kBlockUnits, part.layer.inputs - first), part.worker.own.panel);
    with_constant<kPanelVectors>(
        part.vectors, [&](auto vectors) { add_chosen_block<vectors>(part, inputs, first, also); });
  }
}

void choose_kept(const Worker& worker, const SharedInputs& inputs, int point, int sample_group) {
  const PointMasks masks(worker, inputs, point, sample_group);
  for (int word = 0; word < inputs.words(); ++word) {
    inputs.chosen_at(point, word)[sample_group] = masks.kept(word);
  }
}

float add_cost(const Demand& demand) {
  return sharing_cost(demand) + rows_cost(demand.layer, demand.live * (1 - demand.rate));
}

void multiply_by_adding(const Worker& worker, const Layer& layer, const Activations&,
                        const Target& target) {
  Scratch scratch(worker);
  const SharedInputs inputs(scratch, worker.plan, layer);
  prepare_tile(
      worker,
      [&](int point) {
        read_point(worker, inputs, point);
        scan_point(worker, inputs, point);
      },
      [&](int point, int group) { choose_kept(worker, inputs, point, group); });
  each_part(worker, layer, target, kPanelWords, [&](const Part& part) {
    add_chosen(part, inputs, [](int, int, auto) -> const Floats* { return nullptr; });
    part.emit(worker.own.totals);
  });
}

constexpr Product kAdd{"add", Input::shared, add_cost, reserve<SharedInputs>, multiply_by_adding};

}  // namespace
}  // namespace mcdrop::cpu
