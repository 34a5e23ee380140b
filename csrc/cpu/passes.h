// The entry points of the CPU kernels that make one pass over a tensor of torch's.
#pragma once

#include "../chunk.h"

namespace mcdrop::cpu {

struct Passes {
  void (*draw_masks)(const MaskJob& job, int threads);
  // Returns whether there was memory enough.
  bool (*summarise)(const Chunk& chunk, int threads);
};

// One build of passes.cpp each.
extern const Passes baseline_passes, avx2_passes, avx512_passes, neon_passes;

}  // namespace mcdrop::cpu
