// Chooses the kernel, its grid and its tiles from the job and the device's limits. Host code.
//
// Costs are rough cycles on one multiprocessor. They only have to rank the choices.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "layout.h"

namespace mcdrop::cuda {

struct Device {
  int multiprocessors;
  int shared_per_block;  // with the opt-in
  int shared_per_multiprocessor;
  int64_t activation_budget = 128 << 20;  // bytes of workspace for a tile
  // The most for one launch: about a tenth of a second, well within a display's watchdog.
  double launch_cycles = 2e8;
};

// The driver keeps this much of a multiprocessor's shared memory for each block.
constexpr int kReservedSharedBytes = 1024;
constexpr double kGridBarrierCycles = 3000;

inline int columns_of(Product product, Dtype dtype) {
  return product.large ? large_columns(element_bytes(dtype)) : kSmallColumns;
}

// The time that the tensor cores take for a byte of inputs, over that for 16-bit ones.
inline int tensor_cost(const Job& job) {
  return job.chain.dtype == Dtype::float32 && !job.allow_tf32 ? 3 : 1;
}

inline double product_cycles(const Job& job, const Layer& layer, int instances, int blocks,
                             Product product) {
  if (!layer.is_linear()) return kGridBarrierCycles + 0.4 * instances * layer.inputs / blocks;
  const Dtype dtype = job.chain.dtype;
  const int columns = columns_of(product, dtype);
  const int slices = ceil_div(layer.inputs * element_bytes(dtype), kSliceBytes);
  const int64_t tiles = int64_t(ceil_div(instances, kBlockRows)) * ceil_div(layer.outputs, columns);
  // A slice takes as long as its tensor-core work or its bytes from L2, whichever is longer.
  const double tensor = 3.0 * columns * tensor_cost(job);
  const double slice = std::max(tensor, (kBlockRows + columns) * kSliceBytes / 32.0);
  const double tile = ceil_div(slices, product.splits) * slice + 1500 + 16.0 * columns;
  const double merge =
      kGridBarrierCycles + 8.0 * product.splits * instances * layer.outputs / (32.0 * blocks);
  return ceil_div<int64_t>(tiles * product.splits, blocks) * tile +
         (product.splits > 1 ? merge : 0);
}

inline bool may_be_large(const Chain& chain, const Layer& layer) {
  return takes_residuals(columns_of({true, 1}, chain.dtype)) || !chain.has_residuals(layer.after);
}

inline Product choose_product(const Job& job, const Layer& layer, int instances, int blocks) {
  const Dtype dtype = job.chain.dtype;
  const int slices = ceil_div(layer.inputs * element_bytes(dtype), kSliceBytes);
  const auto cycles = [&](Product product) {
    return product_cycles(job, layer, instances, blocks, product);
  };
  Product best{may_be_large(job.chain, layer), 1};
  for (const bool large : {best.large, false}) {
    const int64_t tiles = int64_t(ceil_div(instances, kBlockRows)) *
                          ceil_div(layer.outputs, columns_of({large, 1}, dtype));
    const int most = int(std::clamp<int64_t>(blocks / tiles, 1, slices));
    for (const int splits : {1, ceil_div(most, 4), ceil_div(most, 2), most}) {
      if (cycles({large, splits}) < cycles(best)) best = {large, splits};
    }
  }
  return best;
}

inline Tiling cut_tiles(const Job& job, int capacity) {
  const int samples = even_part(job.samples, capacity);
  return {even_part(job.points, capacity / samples), samples};
}

// A wave is the tiles that the grid works on at once.
inline Tiling wave_of(const Plan& plan) {
  const int teams = plan.kernel == Kernel::wide ? 1 : plan.blocks / plan.turns;
  return {plan.tiling.points * teams, plan.tiling.samples * plan.turns};
}

inline double wide_wave_cycles(const Job& job, const Plan& plan) {
  const int instances = plan.tiling.instances();
  double cycles = 4 * kGridBarrierCycles + 0.2 * instances * job.chain.inputs / plan.blocks;
  for (int i = 0; i < job.chain.layer_count; ++i) {
    cycles += kGridBarrierCycles +
              product_cycles(job, job.chain.layers[i], instances, plan.blocks, plan.products[i]);
  }
  return cycles;
}

inline double narrow_wave_cycles(const Job& job, const Plan& plan) {
  const int splits = plan.products[0].splits;
  const double per_weight = 0.06 * element_bytes(job.chain.dtype) * tensor_cost(job);
  double cycles = 2000 + (plan.turns - 1) * kGridBarrierCycles;
  for (int i = 0; i < job.chain.layer_count; ++i) {
    const Layer& layer = job.chain.layers[i];
    int inputs = layer.inputs;  // of one warp
    if (i == 0) {
      inputs = std::min(inputs, round_up(ceil_div(inputs, splits), kNarrowChunkUnits));
      cycles += 20.0 * inputs + (splits - 1) * (100 + 4.0 * layer.outputs);
    }
    cycles += layer.outputs * (20.0 + (layer.is_linear() ? inputs * per_weight : 10));
  }
  return cycles;
}

inline double wave_cycles(const Job& job, const Plan& plan) {
  return plan.kernel == Kernel::wide ? wide_wave_cycles(job, plan) : narrow_wave_cycles(job, plan);
}

inline double job_cycles(const Job& job, const Plan& plan) {
  return wave_cycles(job, plan) * wave_of(plan).blocks(job) * wave_of(plan).rounds(job);
}

// As many waves as one launch has time for, and at least one.
inline Portion first_portion(const Job& job, const Plan& plan, const Device& device) {
  const Tiling wave = wave_of(plan);
  const auto waves = int64_t(std::max(1.0, device.launch_cycles / wave_cycles(job, plan)));
  const int64_t points = wave.points * std::max<int64_t>(1, waves / wave.rounds(job));
  return {0, std::min(points, job.points), 0,
          int(std::min<int64_t>(waves * wave.samples, job.samples))};
}

// Calls launch(plan) for each portion in order, until one returns false. Returns whether none did.
template <class Launch>
bool each_launch(const Job& job, Plan plan, Launch launch) {
  const int64_t points = plan.portion.last_point;
  const int samples = plan.portion.last_sample;
  for (int64_t point = 0; point < job.points; point += points) {
    for (int sample = 0; sample < job.samples; sample += samples) {
      plan.portion = {point, std::min(point + points, job.points), sample,
                      sample + std::min(samples, job.samples - sample)};
      if (!launch(plan)) return false;
    }
  }
  return true;
}

inline int64_t workspace_bytes(const Chain& chain, const Plan& plan) {
  Arena arena{nullptr};
  WideMemory(arena, chain, plan);
  return arena.bytes;
}

// How many instances a wide tile can have within the budget.
inline int wide_capacity(const Chain& chain, const Device& device) {
  Plan trial{};
  trial.compact = Compaction::suits(chain);
  const int64_t fixed_bytes = workspace_bytes(chain, trial);
  trial.tiling = {kBlockRows / kLeastCompactSamples, kLeastCompactSamples};
  const int64_t block_bytes = workspace_bytes(chain, trial) - fixed_bytes;
  return int(std::clamp<int64_t>(device.activation_budget / block_bytes * kBlockRows, kFragmentRows,
                                 kMaxTileInstances));
}

inline Plan plan_wide(const Job& job, const Device& device) {
  const Chain& chain = job.chain;
  Plan plan{};
  plan.kernel = Kernel::wide;
  // One block to a multiprocessor, so a cooperative grid is resident as a whole.
  plan.blocks = device.multiprocessors;
  plan.shared_bytes =
      kStages * (kBlockRows + large_columns(element_bytes(chain.dtype))) * kSliceBytes;
  plan.tiling = cut_tiles(job, wide_capacity(chain, device));
  for (int i = 0; i < chain.layer_count; ++i) {
    plan.products[i] = choose_product(job, chain.layers[i], plan.tiling.instances(), plan.blocks);
  }
  // Worth a look if it would pay with a quarter of the inputs live, and could fill the card twice.
  const Tile tile = plan.tiling.tile(job, 0, 0);
  plan.compact = Compaction::suits(chain) && may_be_large(chain, chain.layers[0]) &&
                 tile.samples >= kLeastCompactSamples &&
                 compaction_pays(tile, chain.inputs, tile.points * chain.inputs / 4) &&
                 int64_t(tile.instances()) * chain.layers[0].outputs >=
                     2 * plan.blocks * kBlockRows * kSmallColumns;
  plan.workspace_bytes = workspace_bytes(chain, plan);
  plan.portion = first_portion(job, plan, device);
  return plan;
}

// Chooses a narrow kernel's tiles and grid. Smaller tiles and turns reach more multiprocessors, and
// cost a barrier for each turn.
inline Plan spread_narrow(const Job& job, const Device& device, Plan plan) {
  const int resident =
      std::min(resident_blocks(plan.kernel),
               device.shared_per_multiprocessor / (plan.shared_bytes + kReservedSharedBytes));
  struct Choice {
    Plan plan;
    double cycles;
  };
  std::vector<Choice> choices;
  for (int splits = 1; splits <= kWarps; splits *= 2) {
    plan.products[0].splits = splits;
    plan.tiling = cut_tiles(job, kBlockRows / splits);
    const int teams =
        int(std::min<int64_t>(plan.tiling.blocks(job), resident * device.multiprocessors));
    // Turns need a cooperative grid, which is sure to fit with one block to a multiprocessor.
    const int most = std::clamp(device.multiprocessors / teams, 1, plan.tiling.rounds(job));
    for (const int turns : {1, even_part(plan.tiling.rounds(job), most)}) {
      plan.turns = turns;
      plan.blocks = teams * turns;
      choices.push_back({plan, job_cycles(job, plan)});
    }
    if (teams >= device.multiprocessors) break;
  }
  // The costs cannot separate plans that are this close. They leave out how warps slow each other
  // on a multiprocessor, so of such plans the one that reaches most multiprocessors is taken.
  constexpr double kCloseEnough = 1.25;
  double cheapest = choices[0].cycles;
  for (const Choice& choice : choices) cheapest = std::min(cheapest, choice.cycles);
  const auto merit = [&](const Choice& choice) {
    return std::tuple(choice.cycles <= kCloseEnough * cheapest,
                      std::min(choice.plan.blocks, device.multiprocessors), -choice.cycles);
  };
  return std::max_element(choices.begin(), choices.end(),
                          [&](const Choice& a, const Choice& b) { return merit(a) < merit(b); })
      ->plan;
}

// Nothing if the chain does not fit.
inline std::optional<Plan> plan_narrow(const Job& job, const Device& device) {
  const Chain& chain = job.chain;
  int widest = chain.fork_width;
  for (int i = 0; i < chain.layer_count; ++i) widest = std::max(widest, chain.layers[i].outputs);
  Plan plan{};
  const bool is_plain = !chain.sampled_input && !chain.fork_width && !chain.addend_count;
  plan.kernel = is_plain && widest <= narrow_outputs(Kernel::narrow_64) ? Kernel::narrow_64
                                                                        : Kernel::narrow_128;
  Arena arena{nullptr};
  NarrowMemory(arena, plan.kernel, chain);
  for (int i = 0; i < chain.layer_count; ++i) {
    take_resident_weights(arena, chain.layers[i], chain.dtype);
  }
  if (chain.layer_count == 0 || !chain.layers[0].is_linear() ||
      widest > narrow_outputs(plan.kernel) || arena.bytes > device.shared_per_block) {
    return {};
  }
  plan.shared_bytes = int(arena.bytes);
  plan = spread_narrow(job, device, plan);
  plan.portion = first_portion(job, plan, device);
  return plan;
}

inline Plan make_plan(const Job& job, const Device& device) {
  const std::optional<Plan> narrow = plan_narrow(job, device);
  if (narrow && job.points >= device.multiprocessors) return *narrow;
  // Turns are slow for very many samples of few points, which the wide kernel merges in a tree.
  const Plan wide = plan_wide(job, device);
  return narrow && job_cycles(job, *narrow) <= job_cycles(job, wide) ? *narrow : wide;
}

// For a cooperative grid that did not fit, as when the process has only part of the card. The tiles
// and products stay, so the workspace is still enough.
inline Plan with_smaller_grid(const Job& job, Plan plan, const Device& device) {
  plan.blocks /= plan.kernel == Kernel::wide ? 2 : plan.turns;
  plan.turns = 1;
  plan.portion = first_portion(job, plan, device);
  return plan;
}

// For users, such as "wide kernel: compacted or large, small in 4 splits".
inline std::string describe(const Chain& chain, const Plan& plan) {
  const auto in_splits = [](Product product) {
    return product.splits > 1 ? " in " + std::to_string(product.splits) + " splits" : "";
  };
  if (plan.kernel != Kernel::wide) {
    std::string text =
        "narrow kernel, for up to " + std::to_string(narrow_outputs(plan.kernel)) + " outputs";
    if (plan.turns > 1) text += ", samples in " + std::to_string(plan.turns) + " turns";
    if (plan.products[0].splits > 1) text += ", inputs" + in_splits(plan.products[0]);
    return text;
  }
  std::string products;
  for (int i = 0; i < chain.layer_count; ++i) {
    if (!chain.layers[i].is_linear()) continue;
    const Product product = plan.products[i];
    products += products.empty() ? ": " : ", ";
    if (i == 0 && plan.compact) products += "compacted or ";
    products += (product.large ? "large" : "small") + in_splits(product);
  }
  return "wide kernel" + products;
}

}  // namespace mcdrop::cuda
