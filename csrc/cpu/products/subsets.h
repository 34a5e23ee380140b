// The subsets product: for each four live inputs of a point, a table of the 16 sums of their weight
// rows. A sample then adds one entry for four inputs. Lanes are outputs.
//
// An input's *rank* is its place among the point's live inputs.
#pragma once

#include "shared_inputs.h"

namespace mcdrop::cpu {
namespace {

constexpr int kSubsetUnits = 4, kTableEntries = 1 << kSubsetUnits;
constexpr int kTables = kWordUnits / kSubsetUnits, kTableVectors = kTableEntries * kWordVectors;

// How to pack a word's live bits at its low end. Each must move down past the dead ones below it,
// and stage s moves by 2^s those whose distance has that bit.
constexpr int kMoveStages = 5;
struct Moves {
  uint32_t bits[kMoveStages];
};

MCDROP_INLINE Moves moves_of(uint32_t live) {
  Moves moves;
  uint32_t gaps = ~live << 1;  // each counts for all the bits from itself up
  MCDROP_UNROLL
  for (int stage = 0; stage < kMoveStages; ++stage) {
    uint32_t odd = gaps;
    MCDROP_UNROLL
    for (int reach = 1; reach < kWordUnits; reach *= 2) odd ^= odd << reach;
    moves.bits[stage] = live & odd;
    live = (live & ~odd) | (live & odd) >> (1 << stage);
    gaps &= ~odd;  // every second one is left, to count for two
  }
  return moves;
}

// Here the bits of `chosen` stand for ranks.
struct SubsetsWorkspace : SharedInputs {
  // Shared by the team.
  int* order;       // [point][rank]: the live units
  int* live_count;  // [point]
  int* spans;       // [point]: the most inputs that a word of its ranks reaches across
  Moves* moves;     // [point][word]
  // The thread's own, for one word of outputs.
  Floats* tables;   // [table][subset][vector of outputs], for one word of ranks
  Floats* strip;    // [input][vector of outputs]: weights, transposed, in a ring
  int* next_ranks;  // [point]: the first that is not yet added

  SubsetsWorkspace(Scratch& scratch, const Plan& plan, const Layer& layer)
      : SharedInputs(scratch, plan, layer),
        order(scratch.team.take<int>(int64_t(plan.tiling.points) * width)),
        live_count(scratch.team.take<int>(plan.tiling.points)),
        spans(scratch.team.take<int>(plan.tiling.points)),
        moves(scratch.team.take<Moves>(int64_t(plan.tiling.points) * words())),
        tables(scratch.own.take<Floats>(kTables * kTableVectors)),
        strip(scratch.own.take<Floats>(int64_t(layer.inputs) * kWordVectors)),
        next_ranks(scratch.own.take<int>(plan.tiling.points)) {}
};

void rank_inputs(const SubsetsWorkspace& space, int point) {
  const int words = space.words();
  int* order = space.order + int64_t(point) * space.width;
  int count = 0;
  for (int word = 0; word < words; ++word) {
    space.moves[point * words + word] = moves_of(space.live[point * words + word]);
    for (uint32_t live = space.live[point * words + word]; live != 0; live &= live - 1) {
      order[count++] = word * kWordUnits + __builtin_ctz(live);
    }
  }
  space.live_count[point] = count;
  int span = 0;
  for (int rank = 0; rank < count; rank += kWordUnits) {
    span = greatest(span, order[least(rank + kWordUnits, count) - 1] - order[rank]);
  }
  space.spans[point] = span;
  // No sample chooses a rank past the count, but the tables are built for whole words of ranks.
  while (count % kWordUnits != 0) order[count++] = 0;
}

// Packs the bits of live units together, so that bit r of the stream is that of the r-th of them.
class Compactor {
 public:
  Compactor(Words* to, int stride) : to_(to), stride_(stride) {}

  MCDROP_INLINE void append(Words bits, uint32_t live, const Moves& moves) {
    if (live == 0) return;
    const int count = __builtin_popcount(live);
    if (live & (live + 1)) {
      MCDROP_UNROLL
      for (int stage = 0; stage < kMoveStages; ++stage) {
        const Words moving = bits & moves.bits[stage];
        bits = (bits ^ moving) | moving >> (1 << stage);
      }
    }
    pending_ |= bits << filled_;
    filled_ += count;
    if (filled_ < kWordUnits) return;
    *to_ = pending_;
    to_ += stride_;
    filled_ -= kWordUnits;
    pending_ = filled_ ? bits >> (count - filled_) : Words{};
  }

  MCDROP_INLINE void finish() {
    if (filled_) *to_ = pending_;
  }

 private:
  Words pending_{};
  Words* to_;
  int stride_, filled_ = 0;
};

void choose_ranks(const Worker& worker, const SubsetsWorkspace& space, int point,
                  int sample_group) {
  const PointMasks masks(worker, space, point, sample_group);
  Compactor compactor(space.chosen_at(point, 0) + sample_group, space.sample_groups);
  for (int word = 0; word < space.words(); ++word)
    compactor.append(masks.kept(word), masks.live(word), space.moves[point * space.words() + word]);
  compactor.finish();
}

// table[subset][vector]: the sum of that subset of four weight rows, each times its input.
template <int Vectors>
MCDROP_INLINE void tabulate(const Floats* strip, int ring, const float* values, const int* units,
                            Floats* table) {
  MCDROP_UNROLL
  for (int i = 0; i < Vectors; ++i) {
    Floats sums[kTableEntries];
    MCDROP_UNROLL
    for (int subset = 1; subset < kTableEntries; ++subset) {
      const int lowest = subset & -subset, unit = units[__builtin_ctz(subset)];
      sums[subset] = subset == lowest ? strip[(unit & (ring - 1)) * Vectors + i] * values[unit]
                                      : sums[subset - lowest] + sums[lowest];
      table[subset * kWordVectors + i] = sums[subset];
    }
  }
}

// Adds to each sample's total the entry that it has chosen of each table. With `First`, the totals
// start from the bias.
template <int Vectors, int Tables, bool First>
MCDROP_INLINE void look_up(const Floats* tables, const uint32_t* chosen, Range samples,
                           const Floats* bias, Floats* total) {
  for (int sample = samples.first; sample < samples.last; ++sample, total += Vectors) {
    const uint32_t bits = chosen[sample];
    Floats sums[Vectors];
    MCDROP_UNROLL
    for (int table = 0; table < Tables; ++table) {
      const Floats* entry =
          tables + (bits >> (table * kSubsetUnits)) % kTableEntries * kWordVectors;
      MCDROP_UNROLL
      for (int i = 0; i < Vectors; ++i) {
        const Floats sum = entry[table * kTableVectors + i];
        sums[i] = table == 0 ? sum : sums[i] + sum;
      }
    }
    MCDROP_UNROLL
    for (int i = 0; i < Vectors; ++i) total[i] = (First ? bias[i] : total[i]) + sums[i];
  }
}

// The strip is packed this many inputs at a time, so that its rows are used while they are in L2.
constexpr int kStripUnits = 256;

// Adds the point's words of ranks whose last unit is among the inputs just packed.
template <int Vectors>
__attribute__((noinline)) void subset_sums(const SubsetsWorkspace& space, int point, Range samples,
                                           int packed, int ring, int& rank, const Floats* bias,
                                           Floats* totals, Lookahead& lookahead) {
  const float* values = space.values_of(point);
  const int* order = space.order + int64_t(point) * space.width;
  const Floats* strip = space.strip;
  Floats* tables = space.tables;
  const int count = space.live_count[point];
  for (; rank < count && order[least(rank + kWordUnits, count) - 1] < packed; rank += kWordUnits) {
    const int pairs = least(kTables / 2, ceil_div(count - rank, 2 * kSubsetUnits));  // of tables
    for (int table = 0; table < 2 * pairs; ++table) {
      lookahead.step();
      tabulate<Vectors>(strip, ring, values, order + rank + table * kSubsetUnits,
                        tables + table * kTableVectors);
    }
    const auto* chosen =
        reinterpret_cast<const uint32_t*>(space.chosen_at(point, rank / kWordUnits));
    // The point's next word is too far from the other points' for hardware prefetchers.
    for (int sample = samples.first; sample < samples.last; sample += 16) {
      __builtin_prefetch(chosen + space.sample_groups * kLanes + sample);
    }
    const float* next_values = values + order[rank + kWordUnits - 1];
    for (int line = 0; line < 2; ++line) __builtin_prefetch(order + rank + kWordUnits + 16 * line);
    for (int line = 1; line < 5; ++line) __builtin_prefetch(next_values + 16 * line);
    with_constant<kTables / 2>(pairs, [&](auto constant) __attribute__((always_inline)) {
      rank == 0 ? look_up<Vectors, 2 * constant, true>(tables, chosen, samples, bias, totals)
                : look_up<Vectors, 2 * constant, false>(tables, chosen, samples, bias, totals);
    });
  }
}

// The part is one word of outputs.
void subsets_part(const Part& part, const SubsetsWorkspace& space) {
  const Worker& worker = part.worker;
  for (int table = 0; table < kTables; ++table) {
    Floats* empty = space.tables + table * kTableVectors;
    for (int i = 0; i < kWordVectors; ++i) empty[i] = Floats{};
  }
  int* next_rank = space.next_ranks;
  // The strip keeps only the rows that a word of ranks may still need, so that it stays in L2.
  int tables = 0, ring = kStripUnits;
  worker.each_point(part.instances, [&](int point, Range) {
    next_rank[point] = 0;
    while (ring < space.spans[point] + kStripUnits) ring *= 2;
    tables += space.live_count[point] / kSubsetUnits;
  });
  const int steps = greatest(1, tables / ceil_div(part.layer.inputs, kStripUnits));

  with_constant<kWordVectors>(part.vectors, [&](auto vectors) {
    for (int first = 0; first < part.layer.inputs; first += kStripUnits) {
      const int packed = least(first + kStripUnits, part.layer.inputs);
      part.pack(first, packed - first, space.strip + first % ring * vectors);
      Lookahead lookahead(part, packed, steps, kStripUnits);
      Floats* totals = worker.own.totals;
      worker.each_point(part.instances, [&](int point, Range samples) {
        Floats bias[vectors];
        poisoned_bias<vectors>(part, space, point, bias);
        if (first == 0 && space.live_count[point] == 0) {
          for (int i = 0; i < samples.size() * vectors; ++i) totals[i] = bias[i % vectors];
        }
        subset_sums<vectors>(space, point, samples, packed, ring, next_rank[point], bias, totals,
                             lookahead);
        totals += samples.size() * vectors;
      });
    }
  });
  part.emit(worker.own.totals);
}

float subsets_cost(const Demand& demand) {
  constexpr float kLookups = kLanes == 16 ? 7.5f : 4.8f;  // in the tables of one word of ranks
  const float inputs = float(demand.layer.inputs),
              vectors = float(ceil_div(demand.layer.outputs, kLanes));
  const float words = demand.live * inputs / kWordUnits + 0.3f;
  const float per_word = vectors * (kLookups + 140.0f / demand.samples) + 3;
  return sharing_cost(demand) + words * per_word + 2.0f * vectors +
         inputs * (1.0f / kLanes + 2.0f / demand.samples);
}

void multiply_by_subsets(const Worker& worker, const Layer& layer, const Activations&,
                         const Target& target) {
  Scratch scratch(worker);
  const SubsetsWorkspace space(scratch, worker.plan, layer);
  prepare_tile(
      worker,
      [&](int point) {
        read_point(worker, space, point);
        scan_point(worker, space, point);
        rank_inputs(space, point);
      },
      [&](int point, int group) { choose_ranks(worker, space, point, group); });
  each_part(worker, layer, target, 1, [&](const Part& part) { subsets_part(part, space); });
}

constexpr Product kSubsets{"subsets", Input::shared, subsets_cost, reserve<SubsetsWorkspace>,
                           multiply_by_subsets};

}  // namespace
}  // namespace mcdrop::cpu
