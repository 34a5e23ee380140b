// Tile shapes, and where each buffer lives. The host measures with this what the kernels then use.
#pragma once

#include "../chain.h"

namespace mcdrop::cuda {

constexpr int kWarpLanes = 32, kWarps = 8, kThreads = kWarps * kWarpLanes;

// One tensor-core operation covers this many instances, outputs and bytes of inputs.
constexpr int kFragmentRows = 16, kFragmentColumns = 8, kStepBytes = 32;
// Inputs are taken a slice of two steps at a time, and copied in chunks.
constexpr int kSliceBytes = 2 * kStepBytes, kChunkBytes = 16;

// A block works on this many instances at a time, in both kernels.
constexpr int kBlockRows = kWarps * kFragmentRows;
// The most in a tile of the wide kernel.
constexpr int kMaxTileInstances = 32768;

// A narrow kernel keeps a layer's outputs in one warp's registers, so it comes in two sizes.
enum class Kernel : int { narrow_64, narrow_128, wide };
constexpr int kKernels = 3;
MCDROP_INLINE constexpr int narrow_outputs(Kernel kernel) {
  return kernel == Kernel::narrow_64 ? 64 : 128;
}
// As many as the registers allow.
MCDROP_INLINE constexpr int resident_blocks(Kernel kernel) {
  return kernel == Kernel::narrow_64 ? 2 : 1;
}
// The smaller narrow kernel has no registers to spare for residual steps or a sampled input.
MCDROP_INLINE constexpr bool takes_residuals(Kernel kernel) { return kernel != Kernel::narrow_64; }
// A narrow kernel draws the first layer's input this many units at a time: one mask word for each
// lane.
constexpr int kNarrowChunkUnits = kWarpLanes / kFragmentRows * kWordUnits;

// The wide kernel's products come in two widths. A float32 product needs two sets of sums.
constexpr int kStages = 4, kSmallColumns = 64;
MCDROP_INLINE constexpr int large_columns(int element_bytes) {
  return element_bytes == 4 ? 128 : 256;
}

// The sums of a large product in 16 bits leave no registers for residual steps after it.
MCDROP_INLINE constexpr bool takes_residuals(int columns) { return columns < large_columns(2); }

// Floats, a row for each instance. With a pitch of 8 modulo 32, and the halves of every eight
// columns swapped in rows 4 to 7, neither sums going in nor fragments coming out meet in a bank.
struct Sheet {
  float* values;
  int pitch;

  static MCDROP_INLINE constexpr int pitch_for(int width) {
    return round_up(width, kWordUnits) + 8;
  }
  MCDROP_INLINE float* at(int row, int column) const {
    return values + int64_t(row) * pitch + (column ^ (row & 4));
  }
};

// Elements, with zeros from the end of each row up to a whole word of units.
struct Matrix {
  char* start;
  int pitch;  // bytes

  MCDROP_INLINE char* at(int row, int byte = 0) const {
    return start + int64_t(row) * pitch + byte;
  }
};

MCDROP_INLINE int padded_bytes(int width, Dtype dtype) {
  return round_up(width, kWordUnits) * element_bytes(dtype);
}

// What turns an instance's logits into probabilities, or gives its units mean 0 and variance 1.
struct alignas(16) Normaliser {
  float centre, scale, entropy, unused;
};

// One piece of a reduction that is spread over several warps.
struct alignas(16) Piece {
  uint32_t words[4];
};

struct Product {
  bool large;
  int splits;  // of the inputs: among blocks in the wide kernel, and among warps in the narrow one
};

// The part of a job that one launch does. Its edges are those of tiles, so cutting a job into
// portions changes no bits. Either it has all the samples, or each block has one run of points.
struct Portion {
  int64_t first_point, last_point;
  int first_sample, last_sample;
};

struct Plan {
  Kernel kernel;
  int blocks, shared_bytes;
  int64_t workspace_bytes;
  Tiling tiling;
  // How many neighbouring narrow blocks share the same points. Each computes a round of its own,
  // and then they take turns to add them to the results.
  int turns = 1;
  Portion portion;  // that of the first launch, until each_launch moves it on
  Product products[kMaxLayers];
  bool compact;  // whether to look for zeros in the first layer's input

  bool is_cooperative() const { return kernel == Kernel::wide || turns > 1; }

  // A team is the blocks that share the same points: the whole grid, in the wide kernel. A tile may
  // be past the portion's last point or, if the turns outnumber the rounds left, have no samples.
  MCDROP_INLINE Tile first_tile(const Job& job, int team = 0, int turn = 0) const {
    return tiling.tile_at(job, portion.first_point + team * tiling.points,
                          portion.first_sample + turn * tiling.samples);
  }
  // A loop on this needs no counters, for which the kernels have no registers to spare.
  MCDROP_INLINE Tile tile_after(const Job& job, const Tile& tile, int teams = 1,
                                int turn = 0) const {
    const int own = turn * tiling.samples, next = tile.first_sample - own + turns * tiling.samples;
    const bool last = next >= portion.last_sample;
    return tiling.tile_at(job, tile.first_point + (last ? teams * tiling.points : 0),
                          (last ? portion.first_sample : next) + own);
  }
};

// Shared memory of the narrow kernel. The weights of all layers follow it, one after another.
struct NarrowMemory {
  Sheet sheet;  // each warp owns 16 rows until the logits are in
  Normaliser* normalisers;
  Tile* tile;        // here, because the products leave no registers for it
  Sheet remembered;  // by a fork

  MCDROP_INLINE NarrowMemory(Arena& arena, Kernel size, const Chain& chain) {
    sheet.pitch = Sheet::pitch_for(narrow_outputs(size));
    sheet.values = arena.take<float>(kBlockRows * sheet.pitch);
    normalisers = arena.take<Normaliser>(kBlockRows);
    tile = arena.take<Tile>(1);
    const bool forks = takes_residuals(size) && chain.fork_width > 0;
    remembered = {arena.take<float>(forks ? kBlockRows * sheet.pitch : 0), sheet.pitch};
  }
};

// The odd chunk in the pitch spreads eight rows over all the banks.
MCDROP_INLINE Matrix take_resident_weights(Arena& arena, const Layer& layer, Dtype dtype) {
  const int pitch = layer.is_linear() ? padded_bytes(layer.inputs, dtype) + kChunkBytes : 0;
  return {arena.take<char>(int64_t(round_up(layer.outputs, kFragmentColumns)) * pitch), pitch};
}

// An asynchronous copy needs rows that start on a chunk. Other weights get an aligned copy first.
MCDROP_INLINE bool is_aligned(const Layer& layer, Dtype dtype) {
  return (reinterpret_cast<uintptr_t>(layer.weight) | layer.inputs * element_bytes(dtype)) %
             kChunkBytes ==
         0;
}

// Compaction gives each point tiles of its own, which fewer samples would leave too empty.
constexpr int kLeastCompactSamples = 32;

// `live` counts the nonzero inputs of all the tile's points. The margin pays for the transposition.
MCDROP_INLINE bool compaction_pays(const Tile& tile, int inputs, int live) {
  return 5 * int64_t(live) * ceil_div(tile.samples, kBlockRows) <
         4 * int64_t(inputs) * ceil_div(tile.instances(), kBlockRows);
}

struct alignas(8) LiveWord {
  uint32_t bits;
  int rank;  // how many inputs of earlier words are live
};

// The first layer's inputs that are not zero.
struct Compaction {
  int words;
  LiveWord* live;     // [point][word]
  uint16_t* order;    // [point][rank]: the inputs
  int* counts;        // [point]
  Matrix transposed;  // the weights, a row for each input

  static bool suits(const Chain& chain) {
    return chain.starts_with_one_dropout() && chain.inputs >= 256 && chain.inputs < 1 << 16 &&
           int64_t(chain.inputs) * chain.layers[0].outputs <= 1 << 26;
  }

  Compaction() = default;
  Compaction(Arena& arena, const Chain& chain, int64_t points) {
    words = ceil_div(chain.inputs, kWordUnits);
    live = arena.take<LiveWord>(points * words);
    order = arena.take<uint16_t>(points * (words + 1) * kWordUnits);
    counts = arena.take<int>(points);
    transposed.pitch = padded_bytes(chain.layers[0].outputs, chain.dtype);
    transposed.start = arena.take<char>(int64_t(transposed.pitch) * chain.inputs);
  }

  // With a word to spare, since the pipeline reads ahead.
  MCDROP_INLINE uint16_t* order_of(int point) const {
    return order + point * (words + 1) * kWordUnits;
  }
};

// The workspace of the wide kernel, in global memory.
struct WideMemory {
  char* buffers[2];          // layer i reads buffer i % 2, as a Matrix
  Sheet logits, remembered;  // the second by a fork
  Normaliser* normalisers;
  float* partial_sums;  // [split][instance][padded outputs]
  Piece* pieces;
  Matrix weights[kMaxLayers];
  Compaction compaction;

  WideMemory() = default;
  WideMemory(Arena& arena, const Chain& chain, const Plan& plan)
      : compaction(plan.compact ? Compaction(arena, chain, plan.tiling.points) : Compaction()) {
    const int64_t instances = plan.tiling.instances();
    for (int buffer = 0; buffer < 2; ++buffer) {
      int pitch = 0;
      for (int i = buffer; i < chain.layer_count; i += 2) {
        pitch = greatest(pitch, padded_bytes(chain.layers[i].inputs, chain.dtype));
      }
      buffers[buffer] = arena.take<char>(pitch * instances);
    }
    logits.pitch = Sheet::pitch_for(chain.outputs());
    logits.values = arena.take<float>(logits.pitch * instances);
    remembered.pitch = chain.fork_width ? Sheet::pitch_for(chain.fork_width) : 0;
    remembered.values = arena.take<float>(remembered.pitch * instances);
    normalisers = arena.take<Normaliser>(instances);
    int sums = 0;  // of one instance
    for (int i = 0; i < chain.layer_count; ++i) {
      const int splits = plan.products[i].splits;
      if (splits > 1) sums = greatest(sums, splits * round_up(chain.layers[i].outputs, kWordUnits));
    }
    partial_sums = arena.take<float>(sums * instances);
    pieces = arena.take<Piece>(plan.blocks * kWarps);
    for (int i = 0; i < chain.layer_count; ++i) {
      const Layer& layer = chain.layers[i];
      if (!layer.is_linear() || is_aligned(layer, chain.dtype)) {
        weights[i] = {static_cast<char*>(const_cast<void*>(layer.weight)),
                      layer.inputs * element_bytes(chain.dtype)};
      } else {
        const int pitch = padded_bytes(layer.inputs, chain.dtype);
        weights[i] = {arena.take<char>(int64_t(pitch) * layer.outputs), pitch};
      }
    }
  }
};

}  // namespace mcdrop::cuda
