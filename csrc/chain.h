// What a kernel is asked to do: a chain of layers, its input and where the results go.
//
// A *row* is an index on axis 0 of the input. It holds one feature vector for each *position* (a
// token, a pixel), and each such vector is a *point*. An *instance* is one sample of one point.
#pragma once

#include <cstdint>
#include <type_traits>

#include "activations.h"
#include "philox.h"
#include "portable.h"

namespace mcdrop {

// A Job is passed to CUDA by value, so these keep it below the 4 KiB of kernel parameters.
constexpr int kMaxLayers = 24;
constexpr int kMaxSteps = 80;
constexpr int kMaxAddends = 8;
// Keeps every index within a tile, and every byte offset within a weight's row, inside an int.
constexpr int kMaxWidth = 1 << 22;

enum class Dtype : int { float32, bfloat16, float16 };
enum class Output : int { identity, softmax, sigmoid };

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

MCDROP_INLINE constexpr int element_bytes(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

template <class Element>
constexpr Dtype kDtypeOf = std::is_same_v<Element, float>      ? Dtype::float32
                           : std::is_same_v<Element, Bfloat16> ? Dtype::bfloat16
                                                               : Dtype::float16;

// Calls `body` with a value of the dtype's element type.
template <class Body>
inline void with_element(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::float32:
      return body(float{});
    case Dtype::bfloat16:
      return body(Bfloat16{});
    case Dtype::float16:
      return body(Float16{});
  }
}

enum class StepKind : uint8_t {
  activation,
  dropout,
  affine,
  // The residual steps.
  fork,  // remembers the values, in the place of those of any earlier fork
  join,  // adds the remembered values
  add,   // adds an Addend
};

// What is done to each unit by itself.
struct Step {
  StepKind kind;
  Activation activation;
  uint8_t affine, addend;  // its index among the chain's
  Site site;
  float value;  // a dropout's rescale, an activation's parameter, or an affine's epsilon

  MCDROP_INLINE bool is_dropout() const { return kind == StepKind::dropout; }
};

// A BatchNorm, or the end of a LayerNorm. Any of these may be null; the last two go together.
struct Affine {
  const float *weight, *bias, *mean, *variance;
};

// A tensor of the chain's dtype, whose rows Job::row_of numbers.
struct Addend {
  const void* values;
  bool sampled;
};

// Steps `first` up to `last` of a chain.
struct Span {
  int first, last;
};

enum class LayerKind : int {
  linear,
  normalise,  // to mean zero and variance one over the units
  maxout,     // the largest of each run of inputs / outputs units
};

// What mixes units.
struct Layer {
  const void* weight;  // [outputs, inputs]
  const void* bias;    // [outputs], or null
  int inputs, outputs;
  Span after;
  LayerKind kind;
  float epsilon;

  MCDROP_INLINE bool is_linear() const { return kind == LayerKind::linear; }
};

struct Chain {
  Dtype dtype;  // of the weights and biases
  int inputs;
  bool sampled_input;  // whether each sample has an input of its own
  int fork_width;      // the most units that a fork remembers, or zero
  int addend_count;
  Span entry;  // before the first layer
  int layer_count;
  Layer layers[kMaxLayers];
  Step steps[kMaxSteps];
  Affine affines[kMaxLayers];
  Addend addends[kMaxAddends];

  MCDROP_INLINE int outputs() const {
    return layer_count ? layers[layer_count - 1].outputs : inputs;
  }
  // Whether all samples of a point give the first layer the same input, but for one mask.
  MCDROP_INLINE bool starts_with_one_dropout() const {
    return !sampled_input && layer_count > 0 && layers[0].is_linear() &&
           entry.last == entry.first + 1 && steps[entry.first].is_dropout();
  }
  MCDROP_INLINE bool has_residuals(Span span) const {
    for (int i = span.first; i < span.last; ++i) {
      if (steps[i].kind >= StepKind::fork) return true;
    }
    return false;
  }
  MCDROP_INLINE int widest() const {
    int width = inputs;
    for (int i = 0; i < layer_count; ++i) width = greatest(width, layers[i].outputs);
    return width;
  }
};

// Until a point's last sample is in, these hold its running sums: see Carried in moments.h.
struct Results {
  float *mean, *std, *optimistic, *pessimistic;  // [points, outputs]
  float *entropy, *information;  // softmax: [points]; sigmoid: [points, outputs]; identity: null
  float* draws;                  // [samples, points, outputs]; if given, the rest are null
};

// The instances that go through the chain together, numbered point by point.
struct Tile {
  int64_t first_point;
  int points, first_sample, samples;

  MCDROP_INLINE int instances() const { return points * samples; }
};

struct Job {
  Chain chain;
  const void* input;  // a row of `chain.inputs` elements for each row_of
  Dtype input_dtype;
  Output output;
  int64_t points, positions;  // both below 2^32
  int samples;
  uint32_t row_offset, sample_offset;
  bool shared_masks;
  bool allow_tf32;       // whether CUDA may round the factors of float32 products to eleven bits
  float margin;          // z / sqrt(samples)
  const uint64_t* seed;  // on the job's device, so that a replayed graph sees a new one
  const uint32_t* row_indices;  // on that device too: see row_in_batch
  Results results;

  MCDROP_INLINE Identity<uint32_t> identity(int64_t point, int sample) const {
    const uint32_t row = positions == 1 ? uint32_t(point) : uint32_t(point) / uint32_t(positions);
    return {uint32_t(sample) + sample_offset,
            shared_masks ? 0 : row_in_batch(row_indices, row) + row_offset,
            uint32_t(point) - row * uint32_t(positions)};
  }

  // An operand is [points, units] or, if it is sampled, [samples, points, units].
  MCDROP_INLINE int64_t row_of(bool sampled, int64_t point, int sample) const {
    return sampled ? sample * points + point : point;
  }

  // Whether the tile holds its points' last samples.
  MCDROP_INLINE bool ends_with(const Tile& tile) const {
    return tile.first_sample + tile.samples == samples;
  }
};

// Cuts a job into tiles: blocks of points, each with its samples in rounds.
struct Tiling {
  int points, samples;

  MCDROP_INLINE int instances() const { return points * samples; }
  MCDROP_INLINE int64_t blocks(const Job& job) const {
    return ceil_div<int64_t>(job.points, points);
  }
  MCDROP_INLINE int rounds(const Job& job) const { return ceil_div(job.samples, samples); }
  MCDROP_INLINE Tile tile(const Job& job, int64_t block, int round) const {
    return tile_at(job, block * points, round * samples);
  }
  MCDROP_INLINE Tile tile_at(const Job& job, int64_t first_point, int first_sample) const {
    return {first_point, int(least<int64_t>(points, job.points - first_point)), first_sample,
            least(samples, job.samples - first_sample)};
  }
};

// Hands out aligned pieces of one allocation. With a null base it only measures them.
struct Arena {
  char* base;
  int64_t bytes = 0;

  template <class T>
  MCDROP_INLINE T* take(int64_t count) {
    const int64_t offset = bytes;
    bytes += round_up<int64_t>(count * sizeof(T), 128);
#ifndef __CUDA_ARCH__  // there the test would hide from the compiler which memory the piece is in
    if (!base) return nullptr;
#endif
    return reinterpret_cast<T*>(base + offset);
  }
};

}  // namespace mcdrop
