// Turns a plane of what a module returns into probabilities in place, and gives their entropies.
#pragma once

#include "../../entropy.h"
#include "../math.h"
#include "blocks.h"
#include "doubles.h"

namespace mcdrop::cpu {
namespace {

// Some classes of each lane's point, `stride` vectors apart.
struct Classes {
  Floats* first;
  int count, stride;

  MCDROP_INLINE Floats& operator[](int index) const { return first[int64_t(index) * stride]; }

  // Calls body(first, last) for runs. Sums are taken a run at a time, or their error would grow
  // with the number of classes.
  template <class Body>
  MCDROP_INLINE void each_run(Body body) const {
    constexpr int kRun = 64;
    for (int start = 0; start < count; start += kRun) body(start, least(count, start + kRun));
  }
};

MCDROP_INLINE Floats greater_of(Floats a, Floats b) { return a > b ? a : b; }

MCDROP_INLINE Floats probability_of(Form form, Floats value) {
  return form == Form::logarithms ? Math::exp(value) : value;
}

// Returns the entropies. If `OnePoint`, the lanes are all classes of one point.
template <bool OnePoint>
MCDROP_INLINE Floats softmax(Form form, const Classes classes) {
  const auto total = [](Floats sums) { return OnePoint ? splat(lane_sum(sums)) : sums; };
  if (form != Form::logits) {
    Floats entropy{};
    classes.each_run([&](int first, int last) {
      Floats part{};
      for (int i = first; i < last; ++i) {
        part += entropy_term<Math>(classes[i] = probability_of(form, classes[i]));
      }
      entropy += part;
    });
    return total(entropy);
  }
  Floats top = classes[0];
  for (int i = 1; i < classes.count; ++i) top = greater_of(classes[i], top);
  if (OnePoint) {
    const Floats lanes = top;
    for (int lane = 0; lane < kLanes; ++lane) top = greater_of(splat(lanes[lane]), top);
  }
  SoftmaxSums<Math> sums;
  classes.each_run([&](int first, int last) {
    SoftmaxSums<Math> part;
    for (int i = first; i < last; ++i) classes[i] = part.add(classes[i] - top);
    sums.total += part.total;
    sums.weighted += part.weighted;
  });
  sums = {total(sums.total), total(sums.weighted)};
  const Floats scale = 1.0f / sums.total;
  for (int i = 0; i < classes.count; ++i) classes[i] *= scale;
  return sums.entropy();
}

// Adds the entropies to `entropies`, which has a vector for each that entropy_vectors counts.
__attribute__((noinline)) void to_probabilities(const Chunk& chunk, const Blocks& blocks,
                                                const Block& block, Floats* plane,
                                                Wide* entropies) {
  const int vectors = block.vectors(), lines = blocks.lines;
  const Form form = chunk.form;
  if (chunk.output == Output::sigmoid) {
    for (int i = 0; i < lines * vectors; ++i) {
      Bernoulli<Floats> one;
      if (form == Form::logits) {
        one = bernoulli<Math>(plane[i]);
      } else {
        one.probability = probability_of(form, plane[i]);
        one.entropy = binary_entropy<Math>(one.probability);
      }
      plane[i] = one.probability;
      entropies[i] += widened(one.entropy);
    }
  } else if (blocks.classes_are_lanes) {
    const Floats impossible = splat(form == Form::probabilities ? 0.0f : -__builtin_inff());
    Floats& last = plane[vectors - 1];
    last = Ints(lane_numbers(EachLane{})) < block.lanes(vectors - 1) ? last : impossible;
    entropies[0] += widened(softmax<true>(form, {plane, vectors, 1}));
  } else {
    for (int i = 0; i < vectors; ++i) {
      entropies[i] += widened(softmax<false>(form, {plane + i, lines, vectors}));
    }
  }
}

MCDROP_INLINE int entropy_vectors(const Chunk& chunk, const Blocks& blocks, int vectors) {
  if (chunk.output == Output::softmax) return blocks.classes_are_lanes ? 1 : vectors;
  return chunk.output == Output::sigmoid ? blocks.lines * vectors : 0;
}

}  // namespace
}  // namespace mcdrop::cpu
