// The entry points of the CPU kernels that make one pass over a tensor of torch's.
#pragma once

#include "../chunk.h"
#include "../pooling.h"
#include "../stage.h"

namespace mcdrop::cpu {

// A group norm in float32. Its input and output are [image][position][channel].
struct GroupNorm {
  int64_t images, positions;
  int channels, groups;
  double epsilon;
  const float *input, *weight, *bias;  // the last two may be null
  float* output;
};

struct Passes {
  void (*draw_masks)(const MaskJob& job, int threads);
  // The rest return whether there was memory enough.
  bool (*run_steps)(const Stage& stage, int threads);
  bool (*summarise)(const Chunk& chunk, int threads);
  bool (*normalise_groups)(const GroupNorm& job, int threads);
  bool (*max_pool)(const Pooling& job, int threads);
};

// One build of passes.cpp each.
extern const Passes baseline_passes, avx2_passes, avx512_passes, neon_passes;

}  // namespace mcdrop::cpu
