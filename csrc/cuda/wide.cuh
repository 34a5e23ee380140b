// The kernel for wide heads. A persistent grid takes a tile of instances through one layer at a
// time, with a barrier in between and the activations in a workspace of bounded size.
#pragma once

#include "mixing.cuh"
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
      [&](Place place) {
        return context.load_input<Element>(place.point, place.instance, place.unit);
      },
      inputs);
  return 0;
}

template <class Element>
MCDROP_DEVICE void run_wide_tile(const Context& context, const Plan& plan, const WideMemory& memory,
                                 bool& transposed) {
  const Chain& chain = context.job.chain;
  for (int index = enter_chain<Element>(context, plan, memory, transposed);
       index < chain.layer_count; ++index) {
    sync_grid();  // or a layer could start before its input is whole
    const Layer& layer = chain.layers[index];
    const Product product = plan.products[index];
    const Matrix inputs = Destination<Element>{chain, memory, index}.matrix();
    const auto input_run = [&](int instance, int unit) {
      return load_run(reinterpret_cast<const Element*>(inputs.at(instance)), unit, layer.inputs);
    };
    if (layer.is_linear()) {
      if (product.large) {
        multiply_layer<Shape<Element, true>>(context, memory, index, product.splits);
      } else {
        multiply_layer<Shape<Element, false>>(context, memory, index, product.splits);
      }
      if (product.splits == 1) continue;
      sync_grid();  // or a total could miss another block's split
    } else if (layer.kind == LayerKind::normalise) {
      for (int i = GridTeam::warp(); i < context.tile.instances(); i += GridTeam::warps()) {
        const auto own =
            normalisation<kWarpLanes>(layer, [&](int unit) { return input_run(i, unit); });
        if (lane_index() == 0) store(memory.normalisers + i, {own.centre, own.scale, 0, 0});
      }
      sync_grid();  // or an instance could be scaled before its moments are written
    }
    const PartialSums partial(context, memory, layer);
    const auto output_run = [&](Place place) {
      if (layer.is_linear()) return partial.total(product.splits, place);
      if (layer.kind == LayerKind::maxout) {
        return maxout_run(layer, place.unit, [&](int unit) {
          return load_element<Element>(inputs.at(place.instance), unit);
        });
      }
      const Normaliser own = load(memory.normalisers + place.instance);
      return scaled_run(input_run(place.instance, place.unit), {own.centre, own.scale, 0});
    };
    apply_steps_to_tile<GridTeam>(context, layer.after, layer.outputs, output_run,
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
  bool transposed = false;
  for (Tile tile = plan.first_tile(job); tile.first_point < plan.portion.last_point;
       tile = plan.tile_after(job, tile)) {
    const Context context{job, tile, &memory.remembered, kDtypeOf<Element>};
    // With layers, the next tile meets a barrier before it touches what the statistics read.
    if (job.chain.layer_count == 0) sync_grid();  // or it could overwrite the last tile's logits
    run_wide_tile<Element>(context, plan, memory, transposed);
  }
}

}  // namespace mcdrop::cuda
