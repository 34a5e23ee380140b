// The kernel for wide heads. A persistent grid takes a tile of instances through one layer at a
// time, with a barrier in between and the activations in a workspace of bounded size.
#pragma once

#include "products.cuh"
#include "statistics.cuh"

namespace mcdrop::cuda {

// Returns the first layer that is still to do. `transposed` lasts from tile to tile.
template <class Element>
MCDROP_DEVICE int enter_chain(const Context& context, const Plan& plan, const WideMemory& memory,
                              bool& transposed) {
  const Chain& chain = context.job.chain;
  const Destination<Element> inputs{chain, memory, 0};
  if (plan.compact) {
    list_live_inputs<Element>(context, memory.compaction);
    sync_grid();  // or a thread could decide before all points are counted
    if (compaction_pays(context, memory.compaction)) {
      if (!transposed) {
        transpose_weights<Element>(chain.layers[0], memory.weights[0],
                                   memory.compaction.transposed);
      }
      transposed = true;
      write_live_inputs<Element>(context, memory.compaction, inputs.matrix());
      sync_grid();  // or the product could start before its operands are whole
      multiply_live<Shape<Element, true>>(context, memory);
      return 1;
    }
  }
  apply_steps_to_tile<GridTeam>(
      context, chain.entry, chain.inputs,
      [&](Place place) { return context.load_input<Element>(place.point, place.unit); }, inputs);
  return 0;
}

template <class Element>
MCDROP_DEVICE void run_wide_tile(const Context& context, const Plan& plan, const WideMemory& memory,
                                 bool& transposed) {
  const Chain& chain = context.job.chain;
  for (int index = enter_chain<Element>(context, plan, memory, transposed);
       index < chain.layer_count; ++index) {
    sync_grid();  // or a product could start before its input is whole
    const Product product = plan.products[index];
    if (product.large) {
      multiply_layer<Shape<Element, true>>(context, memory, index, product.splits);
    } else {
      multiply_layer<Shape<Element, false>>(context, memory, index, product.splits);
    }
    if (product.splits == 1) continue;
    sync_grid();  // or a total could miss another block's split
    const Layer& layer = chain.layers[index];
    const PartialSums partial(context, memory, layer);
    apply_steps_to_tile<GridTeam>(
        context, layer.after, layer.outputs,
        [&](Place place) { return partial.total(product.splits, place); },
        Destination<Element>{chain, memory, index + 1});
  }
  sync_grid();  // or the statistics could start before the logits are whole
  summarise<GridTeam>(context, plan.tiling, {memory.logits, memory.normalisers, memory.pieces});
}

template <class Element>
MCDROP_DEVICE void run_wide(const Job& job, const Plan& plan, const WideMemory& memory) {
  for (int index = 0; index < job.chain.layer_count; ++index) {
    const Layer& layer = job.chain.layers[index];
    if (memory.weights[index].start != layer.weight) {
      copy_weights<Element, GridTeam>(layer, memory.weights[index], layer.outputs);
    }
  }
  Context context{job, {}};
  bool transposed = false;
  for (int64_t block = 0; block < plan.tiling.blocks(job); ++block) {
    for (int round = 0; round < plan.tiling.rounds(job); ++round) {
      // With layers, the next tile meets a barrier before it touches what the statistics read.
      if (job.chain.layer_count == 0) sync_grid();  // or it could overwrite the last tile's logits
      context.tile = plan.tiling.tile(job, block, round);
      run_wide_tile<Element>(context, plan, memory, transposed);
    }
  }
}

}  // namespace mcdrop::cuda
