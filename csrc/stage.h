// What the library route asks of a kernel. There torch makes the matrix products, and a *stage* is
// the work between two of them, or after the last, on one tile.
//
// The steps kernel takes a tile's values through a bias and the steps, for the next product. The
// moments kernel does the same, and then adds the outputs to the job's results. Whole networks use
// both kernels too, between their own layers.
#pragma once

#include "chain.h"

namespace mcdrop {

// Keeps every index within a tile inside an int, with its rows padded to whole mask words.
constexpr int64_t kMaxStageValues = int64_t{1} << 30;
// A tile's samples are summed in float32.
constexpr int kMaxStageSamples = 4096;

// Between the rows of an operand, in elements. What all samples share has a sample stride of zero.
struct Strides {
  int64_t point, sample;
};

struct Stage {
  // Its input starts with the tile's first row. Its chain has no layers, except that the CPU's
  // steps kernel takes normalisations.
  Job job;
  Tile tile;
  const void* bias;  // [width], or null
  Strides strides;   // of the input
  // Whether the steps kernel's output is [samples, points], and not [points, samples]. The tile
  // then has one sample or all the points.
  bool samples_first;

  MCDROP_INLINE int width() const { return job.chain.inputs; }

  // Both indices count from the start of the tile, whose instances go point by point.
  template <class Element>
  MCDROP_INLINE const Element* input_row(int point, int instance) const {
    const int sample = instance - point * tile.samples;
    return static_cast<const Element*>(job.input) + point * strides.point + sample * strides.sample;
  }

  // Which of the output's rows is that instance's.
  MCDROP_INLINE int row_of(int point, int instance) const {
    return samples_first ? (instance - point * tile.samples) * tile.points + point : instance;
  }

  // The steps kernel's one result is bound in the place of the draws. It has the chain's dtype and
  // a row for each instance, and may be the input itself.
  template <class Element>
  MCDROP_INLINE Element* output_row(int row) const {
    return reinterpret_cast<Element*>(job.results.draws) + int64_t(row) * width();
  }
};

}  // namespace mcdrop
