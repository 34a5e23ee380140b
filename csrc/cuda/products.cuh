// A layer's product in the wide kernel: cut into parts for the blocks, then through its steps.
#pragma once

#include "compaction.cuh"
#include "pipeline.cuh"
#include "steps.cuh"

namespace mcdrop::cuda {

// Where the values that enter layer `index` go. Past the last layer, they are the logits.
template <class Element>
struct Destination {
  const Chain& chain;
  const WideMemory& memory;
  int index;

  MCDROP_DEVICE Matrix matrix() const {
    return {memory.buffers[index % 2], padded_bytes(chain.layers[index].inputs, chain.dtype)};
  }

  MCDROP_DEVICE void operator()(Place place, const Run& run) const {
    if (index == chain.layer_count) {
      store_run<float>(memory.logits.at(place.instance, place.unit), run);
    } else {
      store_run<Element>(matrix().at(place.instance, place.unit * sizeof(Element)), run);
    }
  }
};

// The part of a product that one block computes in one go.
struct Part {
  int first_instance, last_instance, first_output, split;
};

struct Cell {
  int row, column;
};

// The blocks that run together share both operands in L2: they cover the shorter side whole.
MCDROP_DEVICE Cell cell_of(int item, int down, int across) {
  return across <= down ? Cell{item / across, item % across} : Cell{item % down, item / down};
}

// Takes a warp's sums through the layer's steps, by way of its own piece of shared memory.
template <class Shape, class Write>
MCDROP_DEVICE void finish_part(const Context& context, const Layer& layer, Part part,
                               const typename Shape::Tile& sums, Write write) {
  constexpr int kWords = Shape::kWarpColumns / kWordUnits, kRows = kWarpLanes / kWords;
  constexpr int kPitch = Sheet::pitch_for(Shape::kWarpColumns), kDownAtOnce = kRows / kFragmentRows;
  static_assert(kWarps * kRows * kPitch * sizeof(float) <= kStages * Shape::kStageBytes);
  const Sheet staged{reinterpret_cast<float*>(shared_memory()) + warp_index() * kRows * kPitch,
                     kPitch};
  const int first_unit = part.first_output + Shape::warp_column();
  const int word = first_unit / kWordUnits + lane_index() % kWords;
  MCDROP_UNROLL_BY(1)
  for (int pass = 0; pass < Shape::kDown / kDownAtOnce; ++pass) {
    const int first = part.first_instance + Shape::warp_row() + pass * kRows;
    if (first >= part.last_instance || first_unit >= layer.outputs) break;
    // Registers need constant indices, and this way the steps' code exists once.
    MCDROP_UNROLL
    for (int i = 0; i < Shape::kDown; ++i) {
      if (i / kDownAtOnce != pass) continue;
      MCDROP_UNROLL
      for (int j = 0; j < Shape::kAcross; ++j) {
        sums[i][j].write(staged, i % kDownAtOnce * kFragmentRows, j * kFragmentColumns);
      }
    }
    sync_warp();  // or the steps could start on sums that other lanes have not staged
    const int instance = first + lane_index() / kWords;
    const bool exists = instance < part.last_instance && word * kWordUnits < layer.outputs;
    apply_steps(
        takes_residuals(Shape::kColumns) ? context : Context{context.job, context.tile},
        layer.after, layer.outputs, exists ? instance : -1, word,
        [&](Place place) {
          return load_run(staged.at(place.instance - first, place.unit - first_unit));
        },
        write);
    sync_warp();  // or the next pass could overwrite sums that other lanes have not read
  }
  sync_block();  // or the next part's copies could overwrite what other warps have staged
}

// The sums of a product whose inputs are split among blocks.
struct PartialSums {
  float* values;
  int instances, pitch;

  MCDROP_DEVICE PartialSums(const Context& context, const WideMemory& memory, const Layer& layer)
      : values(memory.partial_sums),
        instances(context.tile.instances()),
        pitch(round_up(layer.outputs, kWordUnits)) {}

  MCDROP_DEVICE float* at(int split, int instance, int unit) const {
    return values + (split * instances + instance) * pitch + unit;
  }

  template <class Shape>
  MCDROP_DEVICE void write(Part part, const typename Shape::Tile& sums) const {
    MCDROP_UNROLL
    for (int i = 0; i < 2 * Shape::kDown; ++i) {
      const int instance = part.first_instance + Shape::warp_row() + i * 8 + fragment_row();
      MCDROP_UNROLL
      for (int j = 0; j < Shape::kAcross; ++j) {
        const int unit =
            part.first_output + Shape::warp_column() + j * kFragmentColumns + fragment_column();
        if (instance >= part.last_instance || unit >= pitch) continue;
        store(reinterpret_cast<Pair*>(at(part.split, instance, unit)), sums[i / 2][j].half(i % 2));
      }
    }
  }

  MCDROP_DEVICE Run total(int splits, Place place) const {
    Run total{};
    MCDROP_UNROLL_BY(4)
    for (int split = 0; split < splits; ++split) {
      const Run run = load_run(at(split, place.instance, place.unit));
      MCDROP_UNROLL
      for (int i = 0; i < kRunUnits; ++i) total.at[i] += run.at[i];
    }
    return total;
  }
};

template <class Shape>
MCDROP_DEVICE void start_sums(typename Shape::Tile& sums, const Layer& layer, Part part) {
  MCDROP_UNROLL
  for (int j = 0; j < Shape::kAcross; ++j) {
    sums[0][j].start(part.split == 0 ? layer.bias : nullptr,
                     part.first_output + Shape::warp_column() + j * kFragmentColumns,
                     layer.outputs);
    MCDROP_UNROLL
    for (int i = 1; i < Shape::kDown; ++i) sums[i][j] = sums[0][j];
  }
}

template <class Shape>
MCDROP_DEVICE void multiply_layer(const Context& context, const WideMemory& memory, int index,
                                  int splits) {
  using Element = typename Shape::Element;
  const Chain& chain = context.job.chain;
  const Layer& layer = chain.layers[index];
  const int instances = context.tile.instances();
  const int down = ceil_div(instances, kBlockRows),
            across = ceil_div(layer.outputs, Shape::kColumns);
  const int slices = ceil_div<int>(layer.inputs * sizeof(Element), kSliceBytes);
  for (int item = block_index(); item < down * across * splits; item += block_count()) {
    const auto [row, column] = cell_of(item % (down * across), down, across);
    const Part part{row * kBlockRows, instances, column * Shape::kColumns, item / (down * across)};
    const int first_slice = slices * part.split / splits;

    typename Shape::Tile sums;
    start_sums<Shape>(sums, layer, part);
    with_products<Element>(context.job, [&](auto products) {
      multiply_tile<Shape>(
          products, sums,
          {Destination<Element>{chain, memory, index}.matrix(), part.first_instance,
           part.last_instance, first_slice},
          WeightFeed<Shape>(memory.weights[index], part.first_output, layer.outputs, first_slice),
          slices * (part.split + 1) / splits - first_slice);
    });
    if (splits > 1) {
      PartialSums(context, memory, layer).write<Shape>(part, sums);
    } else {
      finish_part<Shape>(context, layer, part, sums,
                         Destination<Element>{chain, memory, index + 1});
    }
  }
}

// The first layer, on each point's live inputs alone.
template <class Shape>
MCDROP_DEVICE void multiply_live(const Context& context, const WideMemory& memory) {
  using Element = typename Shape::Element;
  const Chain& chain = context.job.chain;
  const Layer& layer = chain.layers[0];
  const Compaction& lists = memory.compaction;
  const int samples = context.tile.samples, own = ceil_div(samples, kBlockRows);
  const int down = context.tile.points * own, across = ceil_div(layer.outputs, Shape::kColumns);
  for (int item = block_index(); item < down * across; item += block_count()) {
    const auto [row, column] = cell_of(item, down, across);
    const int point = row / own;
    const Part part{point * samples + row % own * kBlockRows, (point + 1) * samples,
                    column * Shape::kColumns, 0};
    typename Shape::Tile sums;
    start_sums<Shape>(sums, layer, part);
    with_products<Element>(context.job, [&](auto products) {
      multiply_tile<Shape>(
          products, sums,
          {Destination<Element>{chain, memory, 0}.matrix(), part.first_instance, part.last_instance,
           0},
          GatherFeed<Shape>(lists.transposed, lists.order_of(point), part.first_output),
          ceil_div<int>(load(lists.counts + point) * sizeof(Element), kSliceBytes));
    });
    finish_part<Shape>(context, layer, part, sums, Destination<Element>{chain, memory, 1});
  }
}

}  // namespace mcdrop::cuda
