// The steps on a *span*: some whole rows of floats, end to end. Vectors run across the rows' ends,
// so every width fills them. Each function may write where it reads.
#pragma once

#include "../../activations.h"
#include "../../affine.h"
#include "../math.h"

namespace mcdrop::cpu {
namespace {

constexpr int kVectorsInAWord = kWordUnits / kLanes;

// Writes change(values, first, index, lanes) for each vector. That is vector `index` of the 32
// values from `first`, and has `lanes` values.
template <class Change>
MCDROP_INLINE void change_span(const float* from, float* to, int count, Change change) {
  int first = 0;
  for (; first + kWordUnits <= count; first += kWordUnits) {
    Floats values[kVectorsInAWord];
    MCDROP_UNROLL
    for (int i = 0; i < kVectorsInAWord; ++i) {
      values[i] = change(load(from + first + i * kLanes), first, i, kLanes);
    }
    MCDROP_UNROLL
    for (int i = 0; i < kVectorsInAWord; ++i) store(to + first + i * kLanes, values[i]);
  }
  for (int i = 0, at = first; at < count; ++i, at += kLanes) {
    const int lanes = count - at;
    store(to + at, change(load(from + at, lanes), first, i, lanes), lanes);
  }
}

void add_span(const float* from, const float* other, float* to, int count) {
  change_span(from, to, count, [=](Floats values, int first, int i, int lanes) {
    return values + load(other + first + i * kLanes, lanes);
  });
}

// `by` has an entry for each value, and whole vectors of them.
void scale_span(const float* from, const Scaling<float*> by, float* to, int count) {
  change_span(from, to, count, [=](Floats values, int first, int i, int) {
    const int at = first + i * kLanes;
    return scaled(values,
                  Scaling<Floats>{load(by.centre + at), load(by.scale + at), load(by.shift + at)});
  });
}

template <Activation Kind>
void activate_span(const float* from, float parameter, float* to, int count) {
  change_span(from, to, count, [=](Floats values, int, int, int) {
    activate<Math, 1>(Kind, parameter, &values);
    return values;
  });
}

void activate_span(const float* from, const Step& step, float* to, int count) {
  switch (step.activation) {
#define MCDROP_ENTRY(name, formula) \
  case Activation::name:            \
    return activate_span<Activation::name>(from, step.value, to, count);
    MCDROP_ACTIVATIONS(MCDROP_ENTRY)
#undef MCDROP_ENTRY
  }
}

// `keep` has a bit for each value.
void drop_span(const float* from, const uint32_t* keep, float rescale, float* to, int count) {
  const Words lane_bit = splat(1u) << lane_numbers(EachLane{});
  change_span(from, to, count, [=](Floats values, int first, int i, int) {
    const Words own = lane_bit << i * kLanes;
    // A product and not a choice, so that NaN survives being dropped, as it does in torch.
    return values * ((keep[unsigned(first) / kWordUnits] & own) == own ? splat(rescale) : Floats{});
  });
}

// From the mask words of each row, whose spare bits are clear, to a bit for each value of the span.
// `to` has two words to spare.
void pack_masks(const uint32_t* words, int rows, int width, uint32_t* to) {
  char* next = reinterpret_cast<char*>(to);
  uint64_t pending = 0;
  unsigned filled = 0;
  const auto append = [&](int units) {
    pending |= uint64_t(*words++) << filled;
    __builtin_memcpy(next, &pending, sizeof pending);
    filled += units;
    next += filled / 8;
    pending >>= filled / 8 * 8;
    filled %= 8;
  };
  if (width < kWordUnits) {
    for (int row = 0; row < rows; ++row) append(width);
    return;
  }
  for (int row = 0; row < rows; ++row) {
    for (int left = width; left > 0; left -= kWordUnits) append(least(left, kWordUnits));
  }
}

// Of term(values) over a row. It is summed a run at a time, or its error would grow with the width.
template <class Term>
MCDROP_INLINE float row_average(const float* row, int width, Term term) {
  constexpr int kRunVectors = 128;
  const int whole = width / kLanes, rest = width % kLanes;
  Floats sum{};
  for (int first = 0; first < whole; first += kRunVectors) {
    sum += sum_of(least(kRunVectors, whole - first),
                  [&](int i) { return term(load(row + (first + i) * kLanes)); });
  }
  if (rest) {
    const Floats last = term(load(row + whole * kLanes, rest));
    sum += Ints(lane_numbers(EachLane{})) < rest ? last : Floats{};
  }
  return lane_sum(sum) / float(width);
}

// Each row to mean zero and variance one.
void normalise_span(const float* from, float epsilon, float* to, int rows, int width) {
  for (int row = 0; row < rows; ++row, from += width, to += width) {
    const float mean = row_average(from, width, [](Floats x) { return x; });
    const float variance =
        row_average(from, width, [=](Floats x) { return (x - mean) * (x - mean); });
    const float scale = 1.0f / __builtin_sqrtf(variance + epsilon);
    change_span(from, to, width, [=](Floats x, int, int, int) { return (x - mean) * scale; });
  }
}

}  // namespace
}  // namespace mcdrop::cpu
