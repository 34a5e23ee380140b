// From a tile's logits to the job's results.
#pragma once

#include "../entropy.h"
#include "../welford.h"
#include "math.h"
#include "transpose.h"
#include "workspace.h"

namespace mcdrop::cpu {
namespace {

template <class Body>
MCDROP_INLINE void each_unit(const Activations& buffer, int group, int width, Body body) {
  for (int first = 0; first < width; first += kBlockUnits) {
    Floats* block = buffer.at(group, first);
    const int units = least(kBlockUnits, width - first);
    for (int unit = 0; unit < units; ++unit) body(block[unit]);
  }
}

// In place. Returns the entropies.
Floats softmax(const Activations& logits, int group, int classes) {
  Floats top = *logits.at(group, 0);
  each_unit(logits, group, classes, [&](Floats& logit) { top = logit > top ? logit : top; });
  // Summed a block at a time, or the error would grow with the number of classes.
  SoftmaxSums<Math> sums;
  for (int first = 0; first < classes; first += kBlockUnits) {
    Floats* block = logits.at(group, first);
    SoftmaxSums<Math> part;
    for (int unit = 0; unit < least(kBlockUnits, classes - first); ++unit) {
      block[unit] = part.add(block[unit] - top);
    }
    sums.total += part.total;
    sums.weighted += part.weighted;
  }
  const Floats scale = 1.0f / sums.total;
  each_unit(logits, group, classes, [&](Floats& weight) { weight *= scale; });
  return sums.entropy();
}

void sigmoid(const Activations& logits, const Activations& entropies, int group, int labels) {
  for (int label = 0; label < labels; ++label) {
    const auto [probability, entropy] = bernoulli<Math>(*logits.at(group, label));
    *logits.at(group, label) = probability;
    *entropies.at(group, label) = entropy;
  }
}

// A point's samples, with a few units as lanes.
class Samples {
 public:
  MCDROP_INLINE Samples(const Worker& worker, const Activations& buffer, int point, int first_unit,
                        int units)
      : count_(worker.tile.samples) {
    const int first = point * count_;
    Floats* to = storage_;
    for (int group = first / kLanes; group * kLanes < first + count_; ++group, to += kLanes) {
      transpose(strided_rows(buffer.at(group, first_unit), sizeof(Floats), units), kLanes, to, 1);
    }
    values_ = storage_ + first % kLanes;
  }
  Samples(const Samples&) = delete;

  MCDROP_INLINE Floats operator[](int sample) const { return values_[sample]; }

  // In two passes. Counting from the first sample makes the mean of equal ones exact.
  MCDROP_INLINE Floats mean() const {
    const Floats first = values_[0];
    return first +
           sum_of(count_, [&](int i) { return values_[i] - first; }) * (1.0f / float(count_));
  }
  MCDROP_INLINE Moments<Floats> moments() const {
    const Floats centre = mean();
    return {centre,
            sum_of(count_, [&](int i) { return (values_[i] - centre) * (values_[i] - centre); })};
  }

 private:
  Floats storage_[kMaxTileSamples + 2 * kLanes];
  const Floats* values_;
  int count_;
};

// Where a few units of one point go in the results.
struct Slot {
  int point, first_unit, units;
  int64_t at;

  MCDROP_INLINE Slot(const Worker& worker, int item) {
    const int width = worker.job.chain.outputs(), vectors = ceil_div(width, kLanes);
    point = item / vectors;
    first_unit = item % vectors * kLanes;
    units = least(kLanes, width - first_unit);
    at = (worker.tile.first_point + point) * width + first_unit;
  }
};

void write_draws(const Worker& worker, const Activations& outputs, Slot slot) {
  const Job& job = worker.job;
  const Samples samples(worker, outputs, slot.point, slot.first_unit, slot.units);
  const int64_t stride = job.points * job.chain.outputs();
  float* to = job.results.draws + worker.tile.first_sample * stride + slot.at;
  for (int i = 0; i < worker.tile.samples; ++i, to += stride) store(to, samples[i], slot.units);
}

Summary summarise(const Worker& worker, const Activations& outputs, const Activations& entropies,
                  Slot slot) {
  const auto of = [&](const Activations& buffer) {
    return Samples(worker, buffer, slot.point, slot.first_unit, slot.units);
  };
  return {of(outputs).moments(),
          worker.job.output == Output::sigmoid ? of(entropies).mean() : Floats{}};
}

// Adds a tile's samples to those of the earlier rounds.
void merge(const Worker& worker, const Summary& summary, Slot slot) {
  const Job& job = worker.job;
  const Tile& tile = worker.tile;
  const Results& results = job.results;
  const int64_t at = slot.at;
  const int units = slot.units;
  Moments<Floats> moments = summary.moments;
  if (tile.first_sample) {
    Moments<Floats> all{load(results.mean + at, units), load(results.std + at, units)};
    all.merge(float(tile.first_sample), moments, float(tile.samples));
    moments = all;
  }
  store(results.mean + at, moments.mean, units);

  if (job.output == Output::sigmoid) {
    const Floats sum = summary.entropy * float(tile.samples);
    const Floats earlier = tile.first_sample ? load(results.information + at, units) : Floats{};
    Floats information = running_mean(earlier, tile.first_sample, sum, tile.samples);
    if (worker.job.ends_with(tile)) {
      const Floats entropy = binary_entropy<Math>(moments.mean);
      information = mutual_information(entropy, information, moments.squares);
      store(results.entropy + at, entropy, units);
    }
    store(results.information + at, information, units);
  }

  if (!worker.job.ends_with(tile)) return store(results.std + at, moments.squares, units);
  const auto [std, optimistic, pessimistic] = scores<Math>(moments, float(job.samples), job.margin);
  store(results.std + at, std, units);
  store(results.optimistic + at, optimistic, units);
  store(results.pessimistic + at, pessimistic, units);
}

void reduce_softmax_entropy(const Worker& worker, int point) {
  const Tile& tile = worker.tile;
  const Results& results = worker.job.results;
  const int64_t at = tile.first_point + point;
  const float* entropies =
      reinterpret_cast<const float*>(worker.shared.entropies) + point * tile.samples;
  double sum = 0;
  for (int sample = 0; sample < tile.samples; ++sample) sum += entropies[sample];
  const float earlier = tile.first_sample ? results.information[at] : 0;
  float information = running_mean(earlier, tile.first_sample, float(sum), tile.samples);
  if (worker.job.ends_with(tile)) {
    const int classes = worker.job.chain.outputs();
    double entropy = 0;
    Floats spread{};
    for (int first = 0; first < classes; first += kLanes) {
      const int64_t from = at * classes + first;
      entropy += lane_sum(entropy_term<Math>(load(results.mean + from, classes - first)));
      spread += load(results.std + from, classes - first);
    }
    results.entropy[at] = float(entropy);
    information = mutual_information(float(entropy), information, lane_sum(spread));
  }
  results.information[at] = information;
}

// `spare` is the buffer that the logits are not in.
template <class AwaitTurn>
void reduce(const Worker& worker, const Activations& logits, const Activations& spare,
            AwaitTurn await_turn) {
  const Job& job = worker.job;
  const int width = job.chain.outputs(), vectors = ceil_div(width, kLanes);
  if (job.output == Output::softmax) {
    worker.team.each_small(worker.groups(), [&](int group) {
      worker.shared.entropies[group] = softmax(logits, group, width);
    });
  } else if (job.output == Output::sigmoid) {
    worker.team.each_small(worker.groups(),
                           [&](int group) { sigmoid(logits, spare, group, width); });
  }
  const int slots = worker.tile.points * vectors;
  if (job.results.draws) {
    return worker.team.each_small(slots,
                                  [&](int item) { write_draws(worker, logits, {worker, item}); });
  }
  if (worker.plan.relay) {
    Summary* summaries = worker.shared.summaries;
    for (int i = 0; i < slots; ++i) summaries[i] = summarise(worker, logits, spare, {worker, i});
    await_turn();
    for (int i = 0; i < slots; ++i) merge(worker, summaries[i], {worker, i});
  } else {
    worker.team.each_small(slots, [&](int item) {
      const Slot slot(worker, item);
      merge(worker, summarise(worker, logits, spare, slot), slot);
    });
  }
  if (job.output == Output::softmax) {
    worker.team.each_small(worker.tile.points,
                           [&](int point) { reduce_softmax_entropy(worker, point); });
  }
}

}  // namespace
}  // namespace mcdrop::cpu
