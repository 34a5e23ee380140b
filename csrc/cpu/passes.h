// The entry points of the CPU kernels that make one pass over a tensor of torch's.
#pragma once

#include "../chunk.h"
#include "../stage.h"

namespace mcdrop::cpu {

struct Passes {
  void (*draw_masks)(const MaskJob& job, int threads);
  // These two return whether there was memory enough.
  bool (*run_steps)(const Stage& stage, int threads);
  bool (*summarise)(const Chunk& chunk, int threads);
};

// One build of passes.cpp each.
extern const Passes baseline_passes, avx2_passes, avx512_passes, neon_passes;

}  // namespace mcdrop::cpu
