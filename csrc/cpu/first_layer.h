// The product of the first sampled layer, whose instances share their point's input.
#pragma once

#include "panel.h"
#include "shared_inputs.h"

namespace mcdrop::cpu {
namespace {

// Skipping a dropped NaN would hide it, so it enters through the bias.
template <int Vectors>
MCDROP_INLINE void poisoned_bias(const Part& part, int point, Floats* to) {
  for (int i = 0; i < Vectors; ++i) to[i] = part.bias[i] + part.worker.shared.inputs.poison[point];
}

MCDROP_INLINE Floats* base_total(const Part& part, int point) {
  return part.worker.own.totals + (part.instances.size() + point) * part.vectors;
}

template <int Vectors>
__attribute__((noinline)) void chosen_block(const Part& part, int first) {
  const Worker& worker = part.worker;
  const SharedInputs& inputs = worker.shared.inputs;
  const Floats* panel = worker.own.panel;
  const int word = first / kWordUnits;
  Floats* total = worker.own.totals;
  Lookahead lookahead(part, first + kBlockUnits, part.instances.size());
  worker.each_point(part.instances, [&](int point, Range samples) __attribute__((always_inline)) {
    const float* values = inputs.values + int64_t(point) * inputs.width + first;
    if (worker.plan.method == Method::subtract) {
      const uint32_t* base = inputs.base + point * inputs.words() + word;
      Floats* sum = base_total(part, point);
      for (int i = 0; i < Vectors && first == 0; ++i) sum[i] = Floats{};
      add_rows<Vectors, 1>(base[0] | uint64_t(base[1]) << 32, values, panel, sum, sum);
    }
    Floats bias[Vectors];
    if (first == 0) poisoned_bias<Vectors>(part, point, bias);
    const auto* low = reinterpret_cast<const uint32_t*>(inputs.chosen_at(point, word));
    const auto* high = reinterpret_cast<const uint32_t*>(inputs.chosen_at(point, word + 1));
    for (int sample = samples.first; sample < samples.last; ++sample, total += Vectors) {
      lookahead.step();
      add_rows<Vectors, 1>(low[sample] | uint64_t(high[sample]) << 32, values, panel,
                           first == 0 ? bias : total, total);
    }
  });
}

// Method::add and Method::subtract. Adding is subtracting with nothing in the base.
void chosen_product(const Part& part) {
  const Worker& worker = part.worker;
  for (int first = 0; first < part.layer.inputs; first += kBlockUnits) {
    part.pack(first, least(kBlockUnits, part.layer.inputs - first), worker.own.panel);
    with_constant<kPanelVectors>(part.vectors,
                                 [&](auto vectors) { chosen_block<vectors>(part, first); });
  }
  if (worker.plan.method == Method::subtract) {
    Floats* total = worker.own.totals;
    worker.each_point(part.instances, [&](int point, Range samples) {
      const Floats* negated = base_total(part, point);
      for (int sample = 0; sample < samples.size(); ++sample) {
        for (int i = 0; i < part.vectors; ++i) *total++ -= negated[i];
      }
    });
  }
  part.emit(worker.own.totals);
}

constexpr int kTables = kWordUnits / kSubsetUnits;

// table[subset][vector]: the sum of that subset of four weight rows, each times its input.
template <int Vectors>
MCDROP_INLINE void tabulate(const Floats* strip, const float* values, const int* units,
                            Floats* table) {
  MCDROP_UNROLL
  for (int i = 0; i < Vectors; ++i) {
    Floats sums[kSubsets];
    MCDROP_UNROLL
    for (int subset = 1; subset < kSubsets; ++subset) {
      const int lowest = subset & -subset, unit = units[__builtin_ctz(subset)];
      sums[subset] = subset == lowest ? strip[unit * Vectors + i] * values[unit]
                                      : sums[subset - lowest] + sums[lowest];
      table[subset * kWordVectors + i] = sums[subset];
    }
  }
}

// The strip is packed this many inputs at a time, so that its rows are used while they are in L2.
constexpr int kStripUnits = 256;

// Adds the point's words of ranks whose last unit is among the inputs just packed.
template <int Vectors>
__attribute__((noinline)) void subset_sums(const Part& part, int point, Range samples, int packed,
                                           int& rank, Floats* totals, Lookahead& lookahead) {
  constexpr int kTableVectors = kSubsets * kWordVectors;
  const SharedInputs& inputs = part.worker.shared.inputs;
  const float* values = inputs.values + int64_t(point) * inputs.width;
  const int* order = inputs.order + int64_t(point) * inputs.width;
  const Floats* strip = part.worker.own.strip;
  Floats* tables = part.worker.own.panel;
  const int count = inputs.live_count[point];
  for (; rank < count && order[least(rank + kWordUnits, count) - 1] < packed; rank += kWordUnits) {
    for (int table = 0; table < kTables; ++table) {
      lookahead.step();
      tabulate<Vectors>(strip, values, order + rank + table * kSubsetUnits,
                        tables + table * kTableVectors);
    }
    const auto* chosen =
        reinterpret_cast<const uint32_t*>(inputs.chosen_at(point, rank / kWordUnits));
    Floats* total = totals;
    for (int sample = samples.first; sample < samples.last; ++sample, total += Vectors) {
      const uint32_t bits = chosen[sample];
      Floats sums[Vectors];
      MCDROP_UNROLL
      for (int table = 0; table < kTables; ++table) {
        const Floats* entry = tables + (bits >> (table * kSubsetUnits)) % kSubsets * kWordVectors;
        MCDROP_UNROLL
        for (int i = 0; i < Vectors; ++i) {
          const Floats sum = entry[table * kTableVectors + i];
          sums[i] = table == 0 ? sum : sums[i] + sum;
        }
      }
      MCDROP_UNROLL
      for (int i = 0; i < Vectors; ++i) total[i] += sums[i];
    }
  }
}

// Method::subsets, for one word of outputs.
void subset_product(const Part& part) {
  const Worker& worker = part.worker;
  for (int table = 0; table < kTables; ++table) {
    Floats* empty = worker.own.panel + table * kSubsets * kWordVectors;
    for (int i = 0; i < kWordVectors; ++i) empty[i] = Floats{};
  }
  int* next_rank = worker.own.next_ranks;
  int tables = 0;
  worker.each_point(part.instances, [&](int point, Range) {
    next_rank[point] = 0;
    tables += worker.shared.inputs.live_count[point] / kSubsetUnits;
  });
  const int steps = greatest(1, tables / ceil_div(part.layer.inputs, kStripUnits));

  with_constant<kWordVectors>(part.vectors, [&](auto vectors) {
    for (int first = 0; first < part.layer.inputs; first += kStripUnits) {
      const int packed = least(first + kStripUnits, part.layer.inputs);
      part.pack(first, packed - first, worker.own.strip + first * vectors);
      Lookahead lookahead(part, packed, steps, kStripUnits);
      Floats* totals = worker.own.totals;
      worker.each_point(part.instances, [&](int point, Range samples) {
        for (int i = 0; first == 0 && i < samples.size(); ++i) {
          poisoned_bias<vectors>(part, point, totals + i * vectors);
        }
        subset_sums<vectors>(part, point, samples, packed, next_rank[point], totals, lookahead);
        totals += samples.size() * vectors;
      });
    }
  });
  part.emit(worker.own.totals);
}

void multiply_shared(const Worker& worker, const Layer& layer, const Target& target) {
  prepare_shared_inputs(worker);
  if (worker.plan.method == Method::subsets) {
    each_part(worker, layer, target, 1, subset_product);
  } else {
    each_part(worker, layer, target, kPanelWords, chosen_product);
  }
}

}  // namespace
}  // namespace mcdrop::cpu
