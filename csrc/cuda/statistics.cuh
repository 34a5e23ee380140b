// From a tile's logits to the job's results. Probabilities are never stored.
#pragma once

#include <cfloat>

#include "../entropy.h"
#include "../welford.h"
#include "reduce.cuh"
#include "steps.cuh"

namespace mcdrop::cuda {

struct Logits {
  Sheet sheet;
  Normaliser* normalisers;  // [instance]
  Piece* pieces;            // null in the narrow kernel
};

struct SoftmaxState {
  float top, total, weighted, unused;

  static MCDROP_DEVICE SoftmaxState empty() { return {-FLT_MAX, 0, 0, 0}; }

  MCDROP_DEVICE void merge(const SoftmaxState& other) {
    const bool mine = top > other.top;
    const SoftmaxState high = mine ? *this : other, low = mine ? other : *this;
    const float shift = fmaxf(low.top - high.top, -FLT_MAX), factor = Math::exp(shift);
    const float total_low = factor * low.total;
    *this = {high.top, high.total + total_low,
             high.weighted + factor * low.weighted + shift * total_low, 0};
  }
};

template <class Team>
MCDROP_DEVICE void normalise(const Context& context, Tiling tiling, const Logits& logits) {
  const int classes = context.job.chain.outputs();
  reduce<Team, SoftmaxState>(
      {context.tile.instances(), tiling.points * tiling.samples, ceil_div(classes, kRunUnits),
       Adjacent::terms},
      logits.pieces,
      [&](int instance, int first, int stride) {
        const auto each_logit = [&](auto body) {
          MCDROP_UNROLL_BY(4)
          for (int unit = first * kRunUnits; unit < classes; unit += stride * kRunUnits) {
            const Run run = load_run(logits.sheet.at(instance, unit));
            MCDROP_UNROLL
            for (int i = 0; i < kRunUnits; ++i) {
              if (unit + i < classes) body(run.at[i]);
            }
          }
        };
        float top = -FLT_MAX;
        SoftmaxSums<Math> sums;
        each_logit([&](float logit) { top = fmaxf(top, logit); });
        each_logit([&](float logit) { sums.add(logit - top); });
        return SoftmaxState{top, sums.total, sums.weighted, 0};
      },
      [&](int instance, const SoftmaxState& state) {
        const SoftmaxSums<Math> sums{state.total, state.weighted};
        store(logits.normalisers + instance, {state.top, 1.0f / state.total, sums.entropy(), 0});
      });
}

// One output of one instance. Only a sigmoid has an entropy of its own.
MCDROP_DEVICE Bernoulli<float> output_of(const Job& job, const Logits& logits, int instance,
                                         int unit) {
  const float logit = load(logits.sheet.at(instance, unit));
  if (job.output == Output::identity) return {logit, 0};
  if (job.output == Output::sigmoid) return bernoulli<Math>(logit);
  const Pair normaliser = load(reinterpret_cast<const Pair*>(logits.normalisers + instance));
  return {Math::exp(logit - normaliser.at[0]) * normaliser.at[1], 0};
}

struct MomentState {
  Moments<float> moments;
  float count, entropy;

  static MCDROP_DEVICE MomentState empty() { return {}; }

  MCDROP_DEVICE void merge(const MomentState& other) {
    if (other.count == 0) return;
    moments.merge(count, other.moments, other.count);
    count += other.count;
    entropy += other.entropy;
  }
};

template <class Team>
MCDROP_DEVICE void reduce_moments(const Context& context, Tiling tiling, const Logits& logits) {
  const Job& job = context.job;
  const Tile& tile = context.tile;
  const Results& results = job.results;
  const int width = job.chain.outputs();
  reduce<Team, MomentState>(
      {tile.points * width, tiling.points * width, tile.samples, Adjacent::sums}, logits.pieces,
      [&](int index, int first, int stride) {
        const int first_instance = index / width * tile.samples, unit = index % width;
        MomentState state{};
        MCDROP_UNROLL_BY(4)
        for (int sample = first; sample < tile.samples; sample += stride) {
          const auto [value, entropy] = output_of(job, logits, first_instance + sample, unit);
          state.moments.add(value, 1.0f / ++state.count);
          state.entropy += entropy;
        }
        return state;
      },
      [&](int index, const MomentState& state) {
        const int64_t at = tile.first_point * width + index;
        Moments<float> moments = state.moments;
        if (tile.first_sample) {
          moments = {load(results.mean + at), load(results.std + at)};
          moments.merge(float(tile.first_sample), state.moments, state.count);
        }
        store(results.mean + at, moments.mean);
        if (job.output == Output::sigmoid) {
          const float earlier = tile.first_sample ? load(results.information + at) : 0.0f;
          float information = running_mean(earlier, tile.first_sample, state.entropy, tile.samples);
          if (job.ends_with(tile)) {
            const float entropy = binary_entropy<Math>(moments.mean);
            information = mutual_information(entropy, information, moments.squares);
            store(results.entropy + at, entropy);
          }
          store(results.information + at, information);
        }
        if (!job.ends_with(tile)) return store(results.std + at, moments.squares);
        const auto [std, optimistic, pessimistic] =
            scores<Math>(moments, float(job.samples), job.margin);
        store(results.std + at, std);
        store(results.optimistic + at, optimistic);
        store(results.pessimistic + at, pessimistic);
      });
}

struct EntropyState {
  float of_mean, of_samples, spread, unused;

  static MCDROP_DEVICE EntropyState empty() { return {}; }

  MCDROP_DEVICE void merge(const EntropyState& other) {
    *this = {of_mean + other.of_mean, of_samples + other.of_samples, spread + other.spread, 0};
  }
};

template <class Team>
MCDROP_DEVICE void reduce_softmax_entropy(const Context& context, Tiling tiling,
                                          const Logits& logits) {
  const Tile& tile = context.tile;
  const Results& results = context.job.results;
  const bool last = context.job.ends_with(tile);
  const int classes = last ? context.job.chain.outputs() : 0;
  reduce<Team, EntropyState>(
      {tile.points, tiling.points, greatest(classes, tile.samples), Adjacent::terms}, logits.pieces,
      [&](int point, int first, int stride) {
        EntropyState state{};
        for (int sample = first; sample < tile.samples; sample += stride) {
          state.of_samples += load(&logits.normalisers[point * tile.samples + sample].entropy);
        }
        for (int unit = first; unit < classes; unit += stride) {
          const int64_t at = (tile.first_point + point) * classes + unit;
          state.of_mean += entropy_term<Math>(load(results.mean + at));
          state.spread += load(results.std + at);
        }
        return state;
      },
      [&](int point, const EntropyState& state) {
        const int64_t at = tile.first_point + point;
        const float earlier = tile.first_sample ? load(results.information + at) : 0.0f;
        float information =
            running_mean(earlier, tile.first_sample, state.of_samples, tile.samples);
        if (last) {
          information = mutual_information(state.of_mean, information, state.spread);
          store(results.entropy + at, state.of_mean);
        }
        store(results.information + at, information);
      });
}

template <class Team>
MCDROP_DEVICE void write_draws(const Context& context, const Logits& logits) {
  const Job& job = context.job;
  const Tile& tile = context.tile;
  const int width = job.chain.outputs(), count = tile.instances() * width;
  each_lane<Team>(count, [&](int item) {
    if (item >= count) return;
    const int instance = item / width, unit = item % width;
    const int64_t sample = tile.first_sample + instance % tile.samples;
    const int64_t point = tile.first_point + instance / tile.samples;
    store(job.results.draws + (sample * job.points + point) * width + unit,
          output_of(job, logits, instance, unit).probability);
  });
}

// The whole team must be able to see the logits.
template <class Team>
MCDROP_DEVICE void summarise(const Context& context, Tiling tiling, const Logits& logits) {
  const bool softmax = context.job.output == Output::softmax;
  if (softmax) {
    normalise<Team>(context, tiling, logits);
    Team::sync();  // or an output could be scaled by a normaliser that is not yet written
  }
  if (context.job.results.draws) return write_draws<Team>(context, logits);
  reduce_moments<Team>(context, tiling, logits);
  if (softmax) {
    Team::sync();  // or a point's entropy could miss the mean of one of its classes
    reduce_softmax_entropy<Team>(context, tiling, logits);
  }
}

}  // namespace mcdrop::cuda
