// The grids of the library route's kernels, and where the moments kernel keeps its buffers.
#pragma once

#include "../stage.h"
#include "layout.h"

namespace mcdrop::cuda {

// Blocks of each kernel that fit on a multiprocessor. All wait on memory, so more is better, and
// these leave them enough registers.
constexpr int kResidentStepBlocks = 3, kResidentAddBlocks = 2, kResidentMomentBlocks = 2;
constexpr int kMostMomentBlocks = 512;

// A thread takes one mask word.
inline int step_blocks(const Stage& stage) {
  return ceil_div(stage.tile.instances() * ceil_div(stage.width(), kWordUnits), kThreads);
}

// The grid is cooperative, so all of it must be resident. A small one has cheaper barriers.
inline int moment_blocks(const Stage& stage, int multiprocessors) {
  const int resident = least(kResidentMomentBlocks * multiprocessors, kMostMomentBlocks);
  return least(4 * step_blocks(stage), resident);
}

// The workspace of the moments kernel, in global memory.
struct MomentMemory {
  Sheet logits;
  Normaliser* normalisers;
  Piece* pieces;

  MomentMemory(Arena& arena, int64_t instances, int width) {
    logits.pitch = Sheet::pitch_for(width);
    logits.values = arena.take<float>(logits.pitch * instances);
    normalisers = arena.take<Normaliser>(instances);
    pieces = arena.take<Piece>(kMostMomentBlocks * kWarps);
  }
};

inline int64_t moment_workspace_bytes(int64_t instances, int width) {
  Arena arena{nullptr};
  MomentMemory(arena, instances, width);
  return arena.bytes;
}

}  // namespace mcdrop::cuda
