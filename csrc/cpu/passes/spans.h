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

void larger_span(const float* from, const float* other, float* to, int count) {
  change_span(from, to, count, [=](Floats values, int first, int i, int lanes) {
    return larger(values, load(other + first + i * kLanes, lanes));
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

// A row as whole vectors, and a last one that may overlap the one before it.
struct Row {
  const float* values;
  int width, whole;
  Floats last;
  Ints is_new;  // the lanes of `last` that no other vector has

  MCDROP_INLINE Row(const float* values, int width)
      : values(values), width(width), whole((width - 1) / kLanes) {
    const Ints lanes = Ints(lane_numbers(EachLane{}));
    last = load(values + last_start(), width);
    is_new = whole ? lanes >= whole * kLanes - last_start() : lanes < width;
  }

  MCDROP_INLINE int last_start() const { return greatest(0, width - kLanes); }

  // Of term(values). It is summed a run at a time, or its error would grow with the width.
  template <class Term>
  MCDROP_INLINE float average(Term term) const {
    constexpr int kRunVectors = 128;
    Floats sum = is_new ? term(last) : Floats{};
    for (int first = 0; first < whole; first += kRunVectors) {
      const float* run = values + first * kLanes;
      sum += sum_of(least(kRunVectors, whole - first),
                    [&](int i) { return term(load(run + i * kLanes)); });
    }
    return lane_sum(sum) / float(width);
  }
};

// Each row to mean zero and variance one.
void normalise_span(const float* from, float epsilon, float* to, int rows, int width) {
  // Each pass takes a few rows, which hides how long a sum takes to come out.
  for (; rows > 0; rows -= kLanes, from += kLanes * width, to += kLanes * width) {
    const int count = least(kLanes, rows);
    float means[kLanes], scales[kLanes] = {};
    for (int i = 0; i < count; ++i) {
      means[i] = Row(from + i * width, width).average([](Floats x) { return x; });
    }
    for (int i = 0; i < count; ++i) {
      const float mean = means[i];
      scales[i] =
          Row(from + i * width, width).average([=](Floats x) { return (x - mean) * (x - mean); });
    }
    store(scales, Math::inverse_sqrt(load(scales) + epsilon));
    for (int i = 0; i < count; ++i) {
      const Row row(from + i * width, width);
      const Floats mean = splat(means[i]), scale = splat(scales[i]);
      float* own = to + i * width;
      for (int at = 0; at < row.whole * kLanes; at += kLanes) {
        store(own + at, (load(row.values + at) - mean) * scale);
      }
      store(own + row.last_start(), (row.last - mean) * scale, width);
    }
  }
}

}  // namespace
}  // namespace mcdrop::cpu
