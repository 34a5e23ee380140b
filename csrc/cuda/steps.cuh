// Dropout, activations and affines, on 32 mask words for each warp at a time.
#pragma once

#include "../activations.h"
#include "../affine.h"
#include "../philox.h"
#include "elements.cuh"

namespace mcdrop::cuda {

struct Context {
  const Job& job;
  const Tile& tile;

  MCDROP_DEVICE Identity<uint32_t> identity(int point, int instance) const {
    return job.identity(tile.first_point + point,
                        tile.first_sample + instance - point * tile.samples);
  }

  template <class Element>
  MCDROP_DEVICE Run load_input(int point, int unit) const {
    const int width = job.chain.inputs;
    return load_run(static_cast<const Element*>(job.input) + (tile.first_point + point) * width,
                    unit, width);
  }
};

// Four units of one instance. Both indices count from the start of the tile.
struct Place {
  int point, instance, unit;
};

// Takes the words that the first `slots` lanes name from read(place), through the steps, to
// write(place, run). A lane with a negative instance names none. Units past `width` become zero.
//
// Each lane draws the mask of its own word, so no mask is drawn twice. Four lanes then share the
// values of a word, which keeps their memory accesses side by side.
template <class Read, class Write>
MCDROP_DEVICE void apply_steps(const Context& context, Span steps, int width, int own_instance,
                               int own_word, int slots, Read read, Write write) {
  const Step* all = context.job.chain.steps;
  const int own_point = greatest(own_instance, 0) / context.tile.samples;
  int drawn = steps.first;
  while (drawn < steps.last && !all[drawn].is_dropout()) ++drawn;
  uint32_t own_keep = 0;
  if (drawn < steps.last && own_instance >= 0) {
    own_keep = keep_bits<Math>(load(context.job.seed), all[drawn].site,
                               context.identity(own_point, own_instance), width, own_word,
                               unit_bits(width, own_word));
  }

  constexpr int kSharers = 4, kValues = 2 * kRunUnits;
  // Odd words take their halves in the other order, so that neighbours use different banks.
  const int near = lane_index() % (2 * kSharers) * kRunUnits, far = near ^ (kWordUnits / 2);
  MCDROP_UNROLL_BY(1)
  for (int first = 0; first < slots; first += kWarpLanes / kSharers) {
    const int owner = first + lane_index() / kSharers;
    const int instance = shuffle(own_instance, owner), point = shuffle(own_point, owner);
    const int word = shuffle(own_word, owner);
    const uint32_t first_keep = shuffle(own_keep, owner);
    if (instance < 0) continue;

    const Place places[2] = {{point, instance, word * kWordUnits + near},
                             {point, instance, word * kWordUnits + far}};
    Run runs[2] = {read(places[0]), read(places[1])};
    float values[kValues];
    MCDROP_UNROLL
    for (int i = 0; i < kValues; ++i) values[i] = runs[i / kRunUnits].at[i % kRunUnits];

    for (int index = steps.first; index < steps.last; ++index) {
      const Step& step = all[index];
      if (step.kind == StepKind::activation) {
        activate<Math, kValues>(step.activation, step.value, values);
        continue;
      }
      if (step.kind == StepKind::affine) {
        MCDROP_UNROLL
        for (int i = 0; i < kValues; ++i) {
          const int unit = least(places[i / kRunUnits].unit + i % kRunUnits, width - 1);
          values[i] = scaled(
              values[i], scaling_of<Math>(context.job.chain.affines[step.affine], step.value,
                                          [&](const float* array) { return load(array + unit); }));
        }
        continue;
      }
      // A second dropout between two layers is rare, and each sharer draws its own bits of it.
      const uint32_t keep = index == drawn ? first_keep
                                           : keep_bits<Math>(load(context.job.seed), step.site,
                                                             context.identity(point, instance),
                                                             width, word, 15u << near | 15u << far);
      const uint32_t bits[2] = {keep >> near, keep >> far};
      MCDROP_UNROLL
      for (int i = 0; i < kValues; ++i) {
        // A product and not a choice, so that NaN survives being dropped, as it does in torch.
        values[i] *= bits[i / kRunUnits] >> i % kRunUnits & 1 ? step.value : 0.0f;
      }
    }

    MCDROP_UNROLL
    for (int i = 0; i < kValues; ++i) {
      const bool inside = places[i / kRunUnits].unit + i % kRunUnits < width;
      runs[i / kRunUnits].at[i % kRunUnits] = inside ? values[i] : 0.0f;
    }
    write(places[0], runs[0]);
    write(places[1], runs[1]);
  }
}

// The same for all the words of a tile, shared among a team.
template <class Team, class Read, class Write>
MCDROP_DEVICE void apply_steps_to_tile(const Context& context, Span steps, int width, Read read,
                                       Write write) {
  const int words = ceil_div(width, kWordUnits), count = context.tile.instances() * words;
  each_lane<Team>(count, [&](int item) {
    apply_steps(context, steps, width, item < count ? item / words : -1, item % words, kWarpLanes,
                read, write);
  });
}

MCDROP_DEVICE void write_masks(const MaskJob& job) {
  const int64_t count = job.samples * job.rows * job.row_words;
  for (int64_t item = int64_t(block_index()) * kThreads + thread_index(); item < count;
       item += int64_t(block_count()) * kThreads) {
    store(job.words + item, job.draw<Math>(item / job.row_words, uint32_t(item % job.row_words)));
  }
}

}  // namespace mcdrop::cuda
