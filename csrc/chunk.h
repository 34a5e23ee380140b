// Some samples of one output as a module returns them, and the results that they are added to.
#pragma once

#include "chain.h"

namespace mcdrop {

// What the values of a softmax or a sigmoid are.
enum class Form : int { logits, probabilities, logarithms };

// For each axis of a chunk. A softmax is over the classes; for other outputs, they are any axis.
struct ChunkAxes {
  int64_t samples, outer, classes, inner;
};

struct Chunk {
  const void* values;
  Dtype dtype;
  Output output;
  Form form;
  ChunkAxes sizes, strides;       // strides are in elements
  int64_t first_sample, samples;  // the samples before this chunk, and in all
  float margin;                   // z / sqrt(T)
  Results results;                // [outer, classes, inner], less the classes for their entropies
};

}  // namespace mcdrop
