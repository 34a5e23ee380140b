// What the products share: how a layer is cut into parts, and how weights reach L1.
//
// Weights are read where the module keeps them, on every call, so nothing can go stale.
#pragma once

#include "../transpose.h"
#include "product.h"

namespace mcdrop::cpu {
namespace {

// Some outputs of a layer, for some groups of the tile: what one thread computes in one go.
struct Part {
  const Worker& worker;
  const Layer& layer;
  const Target& target;
  Range outputs, groups, instances;
  int vectors;
  Floats bias[kPanelVectors];

  Part(const Worker& worker, const Layer& layer, const Target& target, Range words, Range groups)
      : worker(worker),
        layer(layer),
        target(target),
        outputs{words.first * kWordUnits, least(words.last * kWordUnits, layer.outputs)},
        groups(groups),
        instances(worker.instances(groups)),
        vectors(ceil_div(outputs.size(), kLanes)),
        bias{} {
    if (layer.bias) read_elements(dtype(), layer.bias, outputs.first, outputs.size(), bias);
  }

  MCDROP_INLINE Dtype dtype() const { return worker.job.chain.dtype; }
  MCDROP_INLINE int64_t row_bytes() const { return int64_t(layer.inputs) * element_bytes(dtype()); }
  MCDROP_INLINE const char* weight(int output, int input) const {
    return static_cast<const char*>(layer.weight) + output * row_bytes() +
           input * element_bytes(dtype());
  }

  // to[input * vectors + vector], for `count` inputs from `first`.
  void pack(int first, int count, Floats* to) const {
    for (int output = outputs.first; output < outputs.last; output += kLanes) {
      const Rows rows = strided_rows(weight(output, first), row_bytes(), outputs.last - output);
      transpose(dtype(), rows, count, to++, vectors);
    }
  }

  // Moves finished totals, a row for each instance, into the target.
  void emit(Floats* totals) const {
    // Spare lanes repeat the last instance, so that they hold nothing slow or stale.
    for (int i = instances.size() * vectors; i < groups.size() * kLanes * vectors; ++i) {
      totals[i] = totals[i - vectors];
    }
    for (int group = groups.first; group < groups.last; ++group, totals += kLanes * vectors) {
      for (int first = outputs.first; first < outputs.last; first += kWordUnits) {
        const int units = round_up(least(kWordUnits, outputs.last - first), 4);
        transpose_whole(totals + (first - outputs.first) / kLanes, vectors, units,
                        target.buffer.at(group, first));
        apply_steps(worker, target, group, first / kWordUnits);
      }
    }
  }
};

// Fetches the next panel's weights a few rows at a time, while the present one is in use. A panel
// is a short piece of many rows, which hardware prefetchers do not follow.
class Lookahead {
 public:
  MCDROP_INLINE Lookahead(const Part& part, int next_input, int steps, int units = kBlockUnits)
      : row_(part.weight(part.outputs.first, least(next_input, part.layer.inputs))),
        stride_(part.row_bytes()),
        bytes_(least(units, part.layer.inputs - next_input) * element_bytes(part.dtype())),
        left_(bytes_ > 0 && stride_ * part.layer.outputs > kCachedTileBytes ? part.outputs.size()
                                                                            : 0),
        rows_per_step_(ceil_div(left_, steps)) {}

  MCDROP_INLINE void step() {
    for (int i = 0; i < rows_per_step_ && left_ > 0; ++i, --left_, row_ += stride_) {
      for (int offset = bytes_ - 1; offset >= 0; offset -= 64)
        __builtin_prefetch(row_ + offset, 0, 2);
    }
  }

 private:
  const char* row_;
  int64_t stride_;
  int bytes_, left_, rows_per_step_;
};

// Runs body(part) over the whole layer, in parts of up to `most_words` words of outputs.
template <class Body>
MCDROP_INLINE void each_part(const Worker& worker, const Layer& layer, const Target& target,
                             int most_words, Body body) {
  const int words = ceil_div(layer.outputs, kWordUnits), threads = worker.team.size;
  int panels = ceil_div(words, most_words), slices = 1;
  // The parts should come out even among the threads. Narrower panels are a little slower, while
  // slicing the instances makes each slice pack the same weights again.
  const int even = round_up(panels, threads);
  if (even * least(2, most_words) <= words || worker.tile.instances() < 32 * threads) {
    panels = least(even, words);
  }
  if (panels % threads != 0 && panels < 4 * threads) {
    slices = least(worker.groups(), panels < threads ? ceil_div(threads, panels) : 2);
  }
  worker.team.each(panels * slices, [&](int item) {
    body(Part(worker, layer, target, share(words, panels, item / slices),
              share(worker.groups(), slices, item % slices)));
  });
}

// Of add_rows over a whole layer, when a share `live` of the inputs is named.
inline float rows_cost(const Layer& layer, float live) {
  const int vectors = ceil_div(layer.outputs, kLanes), panels = ceil_div(vectors, kPanelVectors);
  const float per_input = greatest(0.53f * (vectors + panels), 3.0f * panels);
  const float per_block = 12.0f * panels + 1.5f * vectors;
  return layer.inputs * live * per_input + ceil_div(layer.inputs, kBlockUnits) * per_block +
         2.0f * vectors;
}

// Adds to each instance's sums the panel rows named by its bits, each times its input. One that has
// fewer rows than another makes up for them with row kBlockUnits, which must then be zero.
//
// A block of 64 inputs is summed from zero, in order, and then added to the total. That keeps
// rounding errors small. The dense product does the same, so it agrees with the sparse to the bit.
template <int InputStride, int Instances, int Vectors>
MCDROP_INLINE void sum_rows(uint64_t (&bits)[Instances], const float* inputs, const Floats* panel,
                            Floats (&sums)[Instances][Vectors]) {
  while (true) {
    uint64_t any = 0;
    MCDROP_UNROLL
    for (const uint64_t own : bits) any |= own;
    if (any == 0) return;
    MCDROP_UNROLL
    for (int instance = 0; instance < Instances; ++instance) {
      const int64_t unit = lowest_bit(bits[instance]);
      bits[instance] &= bits[instance] - 1;
      const Floats input = splat(inputs[unit * InputStride]);
      const Floats* row = panel + unit * Vectors;
      // A base register of its own, since Intel cores split an indexed operand into two operations.
      asm("" : "+r"(row));
      MCDROP_UNROLL
      for (int i = 0; i < Vectors; ++i)
        sums[instance][i] = multiply_add(input, row[i], sums[instance][i]);
    }
  }
}

// total = start + the rows of one instance.
template <int Vectors, int InputStride>
MCDROP_INLINE void add_rows(uint64_t bits, const float* inputs, const Floats* panel,
                            const Floats* start, Floats* total) {
  Floats sums[1][Vectors] = {};
  uint64_t own[1] = {bits};
  sum_rows<InputStride>(own, inputs, panel, sums);
  MCDROP_UNROLL
  for (int i = 0; i < Vectors; ++i) total[i] = start[i] + sums[0][i];
}

}  // namespace
}  // namespace mcdrop::cpu
