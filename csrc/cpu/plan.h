// Tile sizes, and the cost model that picks each product. Costs are cycles per instance on a core
// that does two vector loads and two multiply-adds a cycle.
#pragma once

#include "../chain.h"
#include "kernel.h"
#include "vector.h"

namespace mcdrop::cpu {
namespace {

// A panel is this many inputs by up to kPanelWords * 32 outputs: 24 KiB, which stays in L1, with
// one register for each of its vectors of outputs.
constexpr int kBlockUnits = 64;
#if defined(__SSE2__) && MCDROP_VECTOR_BYTES == 16
constexpr int kPanelWords = 1;
#else
constexpr int kPanelWords = 3;
#endif
constexpr int kWordVectors = kWordUnits / kLanes;
constexpr int kPanelVectors = kPanelWords * kWordVectors;

// A panel's totals for this many instances stay in L2.
constexpr int kMaxInstances = 768;
// Near the usual T, so that more samples take more rounds and no more memory.
constexpr int kMaxTileSamples = 128;
constexpr int64_t kMaxTileBytes = 24 << 20;
// A thread works alone on tiles up to the first size. The second fits L2 with room to spare.
constexpr int64_t kSoloTileBytes = 2 << 20, kCachedTileBytes = 256 << 10;
// Up to this many instances in a whole job, its weights are not worth transposing.
constexpr int kFewInstances = 12;
// Threads share out the rounds of a point only if a tile for each is next to no memory.
constexpr int64_t kRelayTileBytes = 512 << 10;
// Less work than this is not worth another thread, in a whole job and in a tile that is shared.
constexpr double kCyclesPerThread = 15000, kCyclesPerMember = 40000;

struct Plan {
  Tiling tiling;
  Method method;
  bool few;  // whether the job has at most kFewInstances
  int threads;
  int team;    // threads to a tile: one, or all
  bool relay;  // whether threads take turns with the rounds of a point, and merge them in order
  int groups;  // vectors of instances in a full tile
};

// Lanes are instances, and every weight is used.
inline float dense_cost(const Layer& layer) {
  return layer.inputs * greatest(0.53f * layer.outputs, 2.0f) / kLanes;
}

// Lanes are outputs, and only the weights of a share `live` of the inputs are used.
inline float sparse_cost(const Layer& layer, float live) {
  const int vectors = ceil_div(layer.outputs, kLanes), panels = ceil_div(vectors, kPanelVectors);
  const float per_input = greatest(0.53f * (vectors + panels), 3.0f * panels);
  const float per_block = 12.0f * panels + 1.5f * vectors;
  return layer.inputs * live * per_input + ceil_div(layer.inputs, kBlockUnits) * per_block +
         2.0f * vectors;
}

inline float packing_cost(const Layer& layer) {
  const bool cached = 4 * int64_t(layer.inputs) * layer.outputs <= kSoloTileBytes;
  return (cached ? 2.0f : 0.75f * kLanes) * layer.inputs * ceil_div(layer.outputs, kLanes);
}

// The methods round differently. So the choice assumes a share of nonzero inputs and does not look:
// a row's result must not depend on its neighbours' values.
inline float first_layer_cost(const Chain& chain, int samples, Method method) {
  constexpr float kLive = 0.7f;
  // Fitted to the times of all four methods on random layers, at each vector width.
  constexpr float kLookups = kLanes == 16 ? 7.5f : 4.8f, kExpansion = kLanes == 16 ? 10.0f : 5.0f;
  const Layer& layer = chain.layers[0];
  const float p = float(chain.steps[chain.entry.first].site.threshold) / kDrawLevels;
  const float inputs = float(layer.inputs), vectors = float(ceil_div(layer.outputs, kLanes));
  const float masks = 4.0f * inputs / kLanes;
  const float shared = (masks * round_up(samples, kLanes) + 8.0f * inputs / kLanes + 80) / samples;
  switch (method) {
    case Method::add:
      return shared + sparse_cost(layer, kLive * (1 - p));
    case Method::subtract:
      return shared + sparse_cost(layer, kLive * p) + sparse_cost(layer, kLive) / samples + vectors;
    case Method::subsets: {
      const float chunks = kLive * inputs / kWordUnits + 0.5f;
      const float per_chunk = vectors * (kLookups + 140.0f / samples) + 3;
      return shared + chunks * per_chunk + 2.0f * vectors +
             inputs * (1.0f / kLanes + 2.0f / samples);
    }
    default:
      return masks + kExpansion * inputs / kLanes +
             least(dense_cost(layer), sparse_cost(layer, kLive * (1 - p)));
  }
}

inline Method choose_method(const Chain& chain, int samples, Method wanted) {
  if (!chain.starts_with_one_dropout()) return Method::expand;
  if (wanted != Method::cheapest) return wanted;
  Method best = Method::expand;
  const Method others[] = {Method::add, Method::subtract, Method::subsets};
  for (const Method method : others) {
    if (first_layer_cost(chain, samples, method) < first_layer_cost(chain, samples, best)) {
      best = method;
    }
  }
  return best;
}

// Activations alternate between two buffers: the input in buffer 0, layer i's output in (i + 1)
// % 2.
inline int buffer_width(const Job& job, Method method, int buffer) {
  const Chain& chain = job.chain;
  int width = buffer == 0 && method == Method::expand ? chain.inputs : 0;
  for (int i = 1 - buffer; i < chain.layer_count; i += 2) {
    width = greatest(width, chain.layers[i].outputs);
  }
  // A sigmoid keeps its entropies in the buffer that the logits are not in.
  if (job.output == Output::sigmoid) width = greatest(width, chain.outputs());
  return round_up(width, kBlockUnits);
}

inline Plan make_plan(const Job& job, int threads, Method wanted) {
  const Chain& chain = job.chain;
  Plan plan{};
  plan.few = job.points <= kFewInstances / job.samples && wanted == Method::cheapest;
  plan.method =
      plan.few ? Method::expand : choose_method(chain, least(job.samples, kMaxTileSamples), wanted);

  double work = 10.0 + chain.inputs * 0.5 + chain.outputs() * 16.0 / kLanes, packing = 0;
  for (int i = 0; i < chain.layer_count; ++i) {
    if (!chain.layers[i].is_linear()) {
      work += 4.0 * chain.layers[i].inputs / kLanes;
      continue;
    }
    work += least(dense_cost(chain.layers[i]), sparse_cost(chain.layers[i], 0.4f));
    packing += packing_cost(chain.layers[i]);
  }
  const double cycles = work * job.points * job.samples + packing;
  plan.threads = int(least<double>(threads, greatest(1.0, cycles / kCyclesPerThread)));

  // How samples are cut must not depend on the threads or the points, or the bits would.
  const int64_t instance_bytes =
      4 * int64_t(buffer_width(job, plan.method, 0) + buffer_width(job, plan.method, 1));
  const int most = int(least<int64_t>(kMaxInstances, kMaxTileBytes / instance_bytes + kLanes));
  const int most_samples = least(most, kMaxTileSamples) / kLanes * kLanes;
  const int samples = least(job.samples, round_up(even_part(job.samples, most_samples), kLanes));

  // Enough instances that packing the weights anew for each tile is a small part of its time.
  const int amortised = int(least<double>(most, 32 * packing / work));
  const int instances = int(least<int64_t>(
      most, greatest<int64_t>(greatest(amortised, samples), kCachedTileBytes / instance_bytes)));
  const int64_t point_bytes = plan.method == Method::expand ? 1 : 8 * int64_t(chain.inputs);
  int points = int(
      greatest<int64_t>(1, least<int64_t>(instances / samples, kMaxTileBytes / 4 / point_bytes)));

  const int64_t own_points = ceil_div<int64_t>(job.points, plan.threads);
  const bool balanced = own_points * plan.threads <= job.points + job.points / 8;
  const bool solo = balanced && instances * instance_bytes <= kSoloTileBytes &&
                    own_points * samples * 4 >= amortised;
  const int rounds = ceil_div(job.samples, samples);
  plan.relay = !solo && job.points < 8 * plan.threads && 2 * rounds >= 3 * plan.threads &&
               samples * instance_bytes <= kRelayTileBytes;
  points = plan.relay ? 1 : even_part(solo ? own_points : job.points, points);
  if (!solo && !plan.relay) {
    const double tile_cycles = work * points * samples + packing;
    plan.threads = int(least<double>(plan.threads, greatest(1.0, tile_cycles / kCyclesPerMember)));
  }
  plan.team = solo || plan.relay ? 1 : plan.threads;
  plan.tiling = {points, samples};
  plan.groups = ceil_div(points * samples, kLanes);
  return plan;
}

}  // namespace
}  // namespace mcdrop::cpu
