// The kernel for narrow heads. All weights stay in shared memory, and each warp takes 16 instances
// through every layer by itself. Only inputs and results touch global memory.
//
// A job of few points is spread further: blocks share a point's samples, and the warps that this
// leaves without instances share the first layer's inputs.
#pragma once

#include "fragments.cuh"
#include "mixing.cuh"
#include "statistics.cuh"
#include "steps.cuh"

namespace mcdrop::cuda {

// One step of a warp's 16 instances, from where this lane's part of it starts.
template <class Element>
MCDROP_DEVICE void load_instances(uint32_t (&a)[4], const float* own, int pitch) {
  if constexpr (sizeof(Element) == 4) {
    load_matrices(a, own);
  } else {
    MCDROP_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Pair pair = load(reinterpret_cast<const Pair*>(own + i % 2 * 8 * pitch + i / 2 * 8));
      a[i] = pack(pair.at[0], pair.at[1], Element{});
    }
  }
}

// Adds the product of the first `count` columns of `rows` with the weights from `first_input` on.
template <class Products, class Element, int Fragments>
MCDROP_DEVICE void multiply_rows(Products products, Sums<Element> (&sums)[Fragments], int outputs,
                                 Sheet rows, int count, Matrix weights, int first_input) {
  constexpr int kStepUnits = kStepBytes / sizeof(Element);
  const char* own =
      weights.at(lane_index() % 8, first_input * sizeof(Element) + lane_index() / 8 * kChunkBytes);
  const float* inputs = sizeof(Element) == 4 ? rows.at(instance_row(), instance_chunk() * kRunUnits)
                                             : rows.at(fragment_row(), fragment_column());
  MCDROP_UNROLL_BY(1)
  for (int column = 0; column < count; column += 2 * kStepUnits, own += kSliceBytes) {
    uint32_t a[2][4];
    load_instances<Element>(a[0], inputs + column, rows.pitch);
    load_instances<Element>(a[1], inputs + column + kStepUnits, rows.pitch);
    MCDROP_UNROLL
    for (int i = 0; i < Fragments; ++i) {
      if (i * kFragmentColumns >= outputs) break;
      uint32_t b[4];
      load_matrices(b, own + i * kFragmentColumns * weights.pitch);
      sums[i].add(products, 0, a[0], {b[0], b[1]});
      sums[i].add(products, 1, a[1], {b[2], b[3]});
    }
  }
}

// A layer without weights, in place. Two lanes share each row.
MCDROP_DEVICE void mix_rows(const Layer& layer, Sheet rows) {
  const int row = lane_index() / 2, own = lane_index() % 2 * kRunUnits;
  const auto read_run = [&](int unit) { return load_run(rows.at(row, unit)); };
  sync_warp();  // or it could read values that other lanes have not written
  if (layer.kind == LayerKind::normalise) {
    const Scaling<float> scaling = normalisation<2>(layer, read_run);
    for (int unit = own; unit < layer.outputs; unit += 2 * kRunUnits) {
      store_run<float>(rows.at(row, unit), scaled_run(read_run(unit), scaling));
    }
  } else if (own == 0) {  // alone, since it writes over inputs that it has finished with
    for (int unit = 0; unit < layer.outputs; unit += kRunUnits) {
      store_run<float>(rows.at(row, unit), maxout_run(layer, unit, [&](int input) {
                         return load(rows.at(row, input));
                       }));
    }
  }
}

struct InPlace {};

// Takes up to 64 units from `first_unit` of a warp's instances through the steps. They are either
// in place in `rows`, or come from an input of `Source` elements to the start of the rows. Units
// from `width` up to a whole word become zero.
//
// Two lanes have each row: a word each or, if there is only one, alternate shares of it. So a lane
// needs no mask but its own, and eight neighbours meet in no bank.
template <class Source>
MCDROP_DEVICE void apply_steps_to_rows(const Context& context, Span span, int width, int first_unit,
                                       int first_instance, Sheet rows) {
  constexpr bool kInPlace = std::is_same_v<Source, InPlace>;
  const int row = lane_index() % kFragmentRows, side = lane_index() / kFragmentRows;
  if (first_instance + row >= context.tile.instances()) return;
  const bool two_words = width - first_unit > kWordUnits;
  const int word_unit = first_unit + (two_words ? side * kWordUnits : 0);
  const int stride = two_words ? kShareUnits : 2 * kShareUnits;
  const int count = least(width - word_unit, kWordUnits);
  const Steps steps(context, span, width);
  const Word word = steps.draw(first_instance + row, word_unit / kWordUnits);

  // A sheet swaps runs only within a share, so the other shares are at plain offsets from these.
  const int column = kInPlace ? word_unit : word_unit - first_unit;
  float* const runs[2] = {rows.at(row, column), rows.at(row, column + kRunUnits)};
  const Source* input = nullptr;
  int whole = 0;  // how far the input can be loaded in whole chunks
  if constexpr (!kInPlace) {
    input = context.input_of<Source>(word.point, word.instance) + word_unit;
    if (reinterpret_cast<uintptr_t>(input) % kChunkBytes == 0) whole = count;
  }
  const auto read = [&](Share& share, int start) {
    if constexpr (kInPlace) {
      share.fill(load_run(runs[0] + start), load_run(runs[1] + start));
    } else if (start + kShareUnits <= whole) {
      share.fill(input + start);
    } else {
      share.fill(load_run(input, start, count), load_run(input, start + kRunUnits, count));
    }
  };

  int start = two_words ? 0 : side * kShareUnits;
  steps.specialise([&](auto change) {
    MCDROP_UNROLL_BY(1)
    for (; start < count; start += stride) {
      Share share{word, {start, start + kRunUnits}, {}};
      read(share, start);
      change(share);
      if (start + kShareUnits > count) share.clear_past(width);
      store_run<float>(runs[0] + start, share.run(0));
      store_run<float>(runs[1] + start, share.run(1));
    }
  });
  MCDROP_UNROLL_BY(1)
  for (; start < kWordUnits; start += stride) {
    store_run<float>(runs[0] + start, {});
    store_run<float>(runs[1] + start, {});
  }
}

// Adds to a warp's rows those of the `splits - 1` other warps that have the same instances.
MCDROP_DEVICE void add_splits(Sheet rows, int outputs, int splits) {
  const int row = lane_index() / 2;
  MCDROP_UNROLL_BY(1)
  for (int unit = lane_index() % 2 * kRunUnits; unit < outputs; unit += 2 * kRunUnits) {
    Run total = load_run(rows.at(row, unit));
    MCDROP_UNROLL_BY(1)
    for (int other = kBlockRows / splits; other < kBlockRows; other += kBlockRows / splits) {
      const Run run = load_run(rows.at(other + row, unit));
      MCDROP_UNROLL
      for (int i = 0; i < kRunUnits; ++i) total.at[i] += run.at[i];
    }
    store_run<float>(rows.at(row, unit), total);
  }
}

// Leaves the logits of a warp's instances in its rows of `sheet`. `weights` is where the layers'
// start. With `splits`, a power of two, the instances fit that share of the sheet, and the warps of
// each further share repeat them on other inputs of the first layer.
template <class Element, int Fragments>
MCDROP_DEVICE void run_warp(const Context& context, Sheet sheet, Arena weights, int splits) {
  const Chain& chain = context.job.chain;
  const int first_instance = warp_index() * kFragmentRows & (kBlockRows / splits - 1);
  const auto own_split = [&] { return warp_index() * splits / kWarps; };
  const Sheet rows{sheet.at(warp_index() * kFragmentRows, 0), sheet.pitch};

  const auto multiply = [&](const Layer& layer, int index) {
    const Matrix matrix = take_resident_weights(weights, layer, chain.dtype);
    Sums<Element> sums[Fragments];
    MCDROP_UNROLL
    for (int i = 0; i < Fragments; ++i) {
      if (i * kFragmentColumns >= layer.outputs) break;
      sums[i].start(own_split() == 0 ? layer.bias : nullptr, i * kFragmentColumns, layer.outputs);
    }
    // The first layer's input can be of any width, so it passes through the rows in chunks.
    const int chunk = index == 0 ? kNarrowChunkUnits : layer.inputs;
    for (int first = own_split() * chunk; first < layer.inputs; first += splits * chunk) {
      if (index == 0) {
        apply_steps_to_rows<Element>(context, chain.entry, layer.inputs, first, first_instance,
                                     rows);
      }
      sync_warp();  // or a fragment could be read before other lanes have written it
      with_products<Element>(context.job, [&](auto products) {
        multiply_rows(products, sums, layer.outputs, rows, least(chunk, layer.inputs - first),
                      matrix, first);
      });
      sync_warp();  // or the rows could be overwritten while other lanes still read them
    }
    MCDROP_UNROLL
    for (int i = 0; i < Fragments; ++i) {
      if (i * kFragmentColumns >= layer.outputs) break;
      sums[i].write(rows, 0, i * kFragmentColumns);
    }
  };

  for (int index = 0; index < chain.layer_count; ++index) {
    const Layer& layer = chain.layers[index];
    if (first_instance < context.tile.instances()) {
      layer.is_linear() ? multiply(layer, index) : mix_rows(layer, rows);
    }
    if (index == 0 && splits > 1) {
      sync_block();  // or a total could miss another warp's split
    }
    if (warp_index() * kFragmentRows >= context.tile.instances()) return;
    if (index == 0 && splits > 1) add_splits(rows, layer.outputs, splits);
    // Even with no steps, the next layer needs zeros up to a whole word.
    if (layer.after.first == layer.after.last && index + 1 == chain.layer_count) return;
    sync_warp();  // or the steps could start on sums that other lanes have not written
    for (int first = 0; first < layer.outputs; first += kNarrowChunkUnits) {
      apply_steps_to_rows<InPlace>(context, layer.after, layer.outputs, first, first_instance,
                                   rows);
    }
  }
}

template <class Element, Kernel Size>
MCDROP_DEVICE void run_narrow(const Job& job, const Plan& plan) {
  const Chain& chain = job.chain;
  Arena arena{shared_memory()};
  const NarrowMemory memory(arena, Size, chain);
  const Arena weights = arena;
  for (int index = 0; index < chain.layer_count; ++index) {
    const Layer& layer = chain.layers[index];
    if (!layer.is_linear()) continue;
    copy_weights<Element, BlockTeam>(layer, take_resident_weights(arena, layer, chain.dtype),
                                     round_up(layer.outputs, kFragmentColumns));
  }

  const int own_turn = block_index() % plan.turns;
  const int own_team = block_index() / plan.turns;
  if (thread_index() == 0) *memory.tile = plan.first_tile(job, own_team, own_turn);
  while (true) {
    sync_block();  // or a warp could outrun the weights, or overwrite the last tile's logits
    if (memory.tile->first_point >= plan.portion.last_point) return;
    const Sheet* remembered = takes_residuals(Size) ? &memory.remembered : nullptr;
    run_warp<Element, narrow_outputs(Size) / kFragmentColumns>(
        {job, *memory.tile, remembered, kDtypeOf<Element>}, memory.sheet, weights,
        plan.products[0].splits);
    const Tile tile = *memory.tile;
    sync_block();  // or the statistics could read logits that another warp has not finished
    if (thread_index() == 0) {
      *memory.tile = plan.tile_after(job, tile, block_count() / plan.turns, own_turn);
    }
    const auto in_turn = [&](auto record) {
      MCDROP_UNROLL_BY(1)
      for (int turn = 0; turn < plan.turns; ++turn) {
        // The first sample of the round whose turn it is, on which all blocks agree.
        const int sample = tile.first_sample + (turn - own_turn) * plan.tiling.samples;
        if (sample >= plan.portion.last_sample) return;
        if (plan.turns > 1 && sample > plan.portion.first_sample) {
          sync_grid();  // or a round could be added before the one that precedes it
        }
        if (turn == own_turn) record();
      }
    };
    summarise<BlockTeam>({job, tile}, plan.tiling, {memory.sheet, memory.normalisers, nullptr},
                         in_turn);
  }
}

}  // namespace mcdrop::cuda
