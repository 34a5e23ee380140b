// Makes a job's Plan. Costs are in cycles, as in products/product.h.
#pragma once

#include "kernel.h"
#include "plan.h"
#include "products/list.h"

namespace mcdrop::cpu {
namespace {

// A panel's totals for this many instances stay in L2.
constexpr int kMaxInstances = 768;
constexpr int64_t kMaxTileBytes = 24 << 20;
// Threads share out the rounds of a point only if a tile for each is next to no memory.
constexpr int64_t kRelayTileBytes = 512 << 10;
// Less work than this is not worth another thread, in a whole job and in a tile that is shared.
constexpr double kCyclesPerThread = 15000, kCyclesPerMember = 40000;

// Of transposing all the weights once.
inline float packing_cost(const Layer& layer) {
  const bool cached = 4 * int64_t(layer.inputs) * layer.outputs <= kSoloTileBytes;
  return (cached ? 2.0f : 0.75f * kLanes) * layer.inputs * ceil_div(layer.outputs, kLanes);
}

// A guess at the share of values that are not zero after the steps, from the share before them.
inline float live_after(const Chain& chain, Span steps, float live) {
  for (int i = steps.first; i < steps.last; ++i) {
    const Step& step = chain.steps[i];
    if (step.is_dropout()) {
      live *= 1 - step.site.rate();
    } else if (step.kind == StepKind::activation) {
      live /= step.activation == Activation::relu ? 2 : 1;
    } else if (step.kind != StepKind::fork) {
      live = 1;
    }
  }
  return live;
}

inline Demand demand_of(const Job& job, int index) {
  // The job's input has often been through a ReLU, and often not.
  constexpr float kLiveInputs = 0.7f;
  const Chain& chain = job.chain;
  Demand demand{chain.layers[index],
                job.points * job.samples,
                least(job.samples, kMaxTileSamples),
                kLiveInputs,
                index == 0 && chain.starts_with_one_dropout(),
                0};
  if (demand.can_share) {
    demand.rate = chain.steps[chain.entry.first].site.rate();
  } else {
    demand.live = index == 0 ? live_after(chain, chain.entry, kLiveInputs)
                             : live_after(chain, chain.layers[index - 1].after, 1);
  }
  return demand;
}

// `wanted` is Options::product.
inline void choose_products(const Job& job, int wanted, Plan& plan) {
  plan.forced_layer = -1;
  for (int i = 0; i < job.chain.layer_count; ++i) {
    if (!job.chain.layers[i].is_linear()) continue;
    const Demand demand = demand_of(job, i);
    const bool forced = wanted != kCheapestProduct && can_take(*kProducts[wanted], demand);
    plan.products[i] = forced ? kProducts[wanted] : cheapest_product(demand);
    if (forced) plan.forced_layer = i;
    wanted = kCheapestProduct;
  }
  plan.shares_input = plan.products[0] && plan.products[0]->input == Input::shared;
}

inline Plan make_plan(const Job& job, int threads, int wanted) {
  const Chain& chain = job.chain;
  Plan plan{};
  choose_products(job, wanted, plan);

  // Rough cycles for each instance, and for each tile.
  double work = 10.0 + chain.inputs * 0.5 + chain.outputs() * 16.0 / kLanes, packing = 0;
  for (int i = 0; i < chain.layer_count; ++i) {
    if (!chain.layers[i].is_linear()) {
      work += 4.0 * chain.layers[i].inputs / kLanes;
      continue;
    }
    work += least(register_tiles_cost(chain.layers[i]), rows_cost(chain.layers[i], 0.4f));
    packing += packing_cost(chain.layers[i]);
  }
  const double cycles = work * job.points * job.samples + packing;
  plan.threads = int(least<double>(threads, greatest(1.0, cycles / kCyclesPerThread)));

  // How samples are cut must not depend on the threads or the points, or the bits would.
  const int64_t instance_bytes =
      4 * int64_t(buffer_width(job, plan, 0) + buffer_width(job, plan, 1) + chain.fork_width);
  const int most = int(least<int64_t>(kMaxInstances, kMaxTileBytes / instance_bytes + kLanes));
  const int most_samples = least(most, kMaxTileSamples) / kLanes * kLanes;
  const int samples = least(job.samples, round_up(even_part(job.samples, most_samples), kLanes));

  // Enough instances that packing the weights anew for each tile is a small part of its time.
  const int amortised = int(least<double>(most, 32 * packing / work));
  const int instances = int(least<int64_t>(
      most, greatest<int64_t>(greatest(amortised, samples), kCachedTileBytes / instance_bytes)));
  const int64_t point_bytes = plan.shares_input ? 8 * int64_t(chain.inputs) : 1;
  int points = int(
      greatest<int64_t>(1, least<int64_t>(instances / samples, kMaxTileBytes / 4 / point_bytes)));

  // Threads take tiles of their own (solo) if the points go round evenly and a tile fits a cache.
  // Failing that they take turns with each point's rounds (relay), or else share every tile.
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
