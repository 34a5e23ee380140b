// The kernel for narrow heads. All weights stay in shared memory, and each warp takes 16 instances
// through every layer by itself. Only inputs and results touch global memory.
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
template <class Element, int Fragments>
MCDROP_DEVICE void multiply_rows(Sums<Element> (&sums)[Fragments], int outputs, Sheet rows,
                                 int count, Matrix weights, int first_input) {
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
      sums[i].first_step(a[0], {b[0], b[1]});
      sums[i].second_step(a[1], {b[2], b[3]});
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

// Leaves the logits of a warp's instances in its rows of `sheet`. `weights` is where the layers'
// start.
template <class Element, int Fragments>
MCDROP_DEVICE void run_warp(const Context& context, Sheet sheet, Arena weights) {
  const Chain& chain = context.job.chain;
  const int first_instance = warp_index() * kFragmentRows;
  const Sheet rows{sheet.at(first_instance, 0), sheet.pitch};
  // Up to 64 units from `first_unit`, written `shift` columns to the left.
  const auto apply = [&](Span steps, int width, int first_unit, int shift, auto read) {
    const int words = width - first_unit > kWordUnits ? 2 : 1;
    const int row = lane_index() >> (words - 1), instance = first_instance + row;
    const bool exists = row < kFragmentRows && instance < context.tile.instances();
    apply_steps(context, steps, width, exists ? instance : -1,
                first_unit / kWordUnits + (lane_index() & (words - 1)), kFragmentRows * words, read,
                [&](Place place, const Run& run) {
                  store_run<float>(rows.at(place.instance - first_instance, place.unit - shift),
                                   run);
                });
  };

  const auto multiply = [&](const Layer& layer, int index) {
    const Matrix matrix = take_resident_weights(weights, layer, chain.dtype);
    Sums<Element> sums[Fragments];
    MCDROP_UNROLL
    for (int i = 0; i < Fragments; ++i) {
      if (i * kFragmentColumns >= layer.outputs) break;
      sums[i].start(layer.bias, i * kFragmentColumns, layer.outputs);
    }
    // The first layer's input can be of any width, so it passes through the rows in chunks.
    const int chunk = index == 0 ? kNarrowChunkUnits : layer.inputs;
    for (int first = 0; first < layer.inputs; first += chunk) {
      if (index == 0) {
        apply(chain.entry, layer.inputs, first, first,
              [&](Place place) { return context.load_input<Element>(place.point, place.unit); });
      }
      sync_warp();  // or a fragment could be read before other lanes have written it
      multiply_rows(sums, layer.outputs, rows, least(chunk, layer.inputs - first), matrix, first);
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
    layer.is_linear() ? multiply(layer, index) : mix_rows(layer, rows);
    // Even with no steps, the next layer needs zeros up to a whole word.
    if (layer.after.first == layer.after.last && index + 1 == chain.layer_count) return;
    sync_warp();  // or the steps could start on sums that other lanes have not written
    for (int first = 0; first < layer.outputs; first += kNarrowChunkUnits) {
      apply(layer.after, layer.outputs, first, 0, [&](Place place) {
        return load_run(rows.at(place.instance - first_instance, place.unit));
      });
    }
  }
}

template <class Element, Kernel Size>
MCDROP_DEVICE void run_narrow(const Job& job, const Plan& plan) {
  const Chain& chain = job.chain;
  Arena arena{shared_memory()};
  const NarrowMemory memory(arena, Size);
  const Arena weights = arena;
  for (int index = 0; index < chain.layer_count; ++index) {
    const Layer& layer = chain.layers[index];
    if (!layer.is_linear()) continue;
    copy_weights<Element, BlockTeam>(layer, take_resident_weights(arena, layer, chain.dtype),
                                     round_up(layer.outputs, kFragmentColumns));
  }

  if (thread_index() == 0) *memory.tile = plan.tiling.tile(job, block_index(), 0);
  while (true) {
    sync_block();  // or a warp could outrun the weights, or overwrite the last tile's logits
    if (memory.tile->first_point >= job.points) return;
    if (warp_index() * kFragmentRows < memory.tile->instances()) {
      run_warp<Element, narrow_outputs(Size) / kFragmentColumns>({job, *memory.tile}, memory.sheet,
                                                                 weights);
    }
    const Tile tile = *memory.tile;
    sync_block();  // or the statistics could read logits that another warp has not finished
    if (thread_index() == 0) *memory.tile = plan.tiling.after(job, tile, block_count());
    summarise<BlockTeam>({job, tile}, plan.tiling, {memory.sheet, memory.normalisers, nullptr});
  }
}

}  // namespace mcdrop::cuda
