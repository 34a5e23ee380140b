// From a tile's logits to the job's results.
#pragma once

#include "../entropy.h"
#include "../moments.h"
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
  [[maybe_unused]] const FlushSubnormals flush;
  Floats top = *logits.at(group, 0);
  for (int first = 0; first < classes; first += kBlockUnits) {
    const Floats* block = logits.at(group, first);
    top = fold(least(kBlockUnits, classes - first), [&](int i) { return block[i]; }, at_least, top);
  }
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
  [[maybe_unused]] const FlushSubnormals flush;
  for (int first = 0; first < labels; first += kBlockUnits) {
    Floats *block = logits.at(group, first), *entropy = entropies.at(group, first);
    const int units = least(kBlockUnits, labels - first);
    // In two passes, since one chain of dependent operations is too long to overlap with the next.
    for (int i = 0; i < units; ++i) entropy[i] = Math::exp(lesser_log_odds(block[i]));
    for (int i = 0; i < units; ++i) {
      const Bernoulli<Floats> one = bernoulli<Math>(block[i], entropy[i]);
      block[i] = one.probability;
      entropy[i] = one.entropy;
    }
  }
}

// Gives each instance of a group a vector of up to kLanes units. Spare lanes repeat the last unit.
MCDROP_INLINE void units_to_lanes(const Floats* from, int units, Floats* to) {
  if (units == kLanes) return transpose_whole(from, 1, kLanes, to);
  transpose(strided_rows(from, sizeof(Floats), units), kLanes, to, 1);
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
      units_to_lanes(buffer.at(group, first_unit), units, to);
    }
    values_ = storage_ + first % kLanes;
  }
  Samples(const Samples&) = delete;

  MCDROP_INLINE Floats operator[](int sample) const { return values_[sample]; }

  // Of the values times `scale`. Counting from the first makes the mean of equal ones exact.
  MCDROP_INLINE Floats mean(Floats scale) const {
    const Floats first = values_[0] * scale;
    return first + sum_of(count_, [&](int i) { return values_[i] * scale - first; }) *
                       (1.0f / float(count_));
  }

  // In three passes: the scale, the mean and the deviations.
  MCDROP_INLINE ScaledMoments<Math> moments() const {
    const Floats largest = fold(count_, [&](int i) { return magnitude(values_[i]); }, at_least);
    auto scaled = ScaledMoments<Math>::up_to(largest);
    const Floats scale = scaled.scale(), centre = mean(scale);
    const Floats squares = sum_of(count_, [&](int i) {
      const Floats deviation = values_[i] * scale - centre;
      return deviation * deviation;
    });
    scaled.moments = {centre, squares};
    if (any_bit(Words(squares != squares))) redo_nonfinite(scaled);
    return scaled;
  }

 private:
  // The passes turn an infinity into NaN, so those lanes take their samples one at a time. The
  // others keep their bits.
  __attribute__((noinline)) void redo_nonfinite(ScaledMoments<Math>& scaled) const {
    Moments<Floats> careful{};
    for (int i = 0; i < count_; ++i) {
      careful.merge(float(i), {values_[i] * scaled.scale(), Floats{}}, 1.0f);
    }
    const auto [mean, squares] = scaled.moments;
    const Ints finite = squares == squares;
    scaled.moments = {finite ? mean : careful.mean, finite ? squares : careful.squares};
  }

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

void write_draws(const Worker& worker, const Activations& outputs, int group) {
  const int width = worker.job.chain.outputs();
  const int instances = worker.instances({group, group + 1}).size();
  float* to[kLanes];
  worker.each_row(group, true, [&](int lane, int64_t row) {
    to[lane] = worker.job.results.draws + row * width;
  });
  for (int first = 0; first < width; first += kLanes) {
    const int units = least(kLanes, width - first);
    Floats rows[kLanes];
    units_to_lanes(outputs.at(group, first), units, rows);
    for (int i = 0; i < instances; ++i) store(to[i] + first, rows[i], units);
  }
}

Summary<Floats> summarise(const Worker& worker, const Activations& outputs,
                          const Activations& entropies, Slot slot) {
  const auto of = [&](const Activations& buffer) {
    return Samples(worker, buffer, slot.point, slot.first_unit, slot.units);
  };
  const Floats entropy =
      worker.job.output == Output::sigmoid ? of(entropies).mean(splat(1.0f)) : Floats{};
  return of(outputs).moments().summary(float(worker.tile.samples), entropy);
}

struct ResultMemory {
  static MCDROP_INLINE float read(const float* from) { return *from; }
  static MCDROP_INLINE void write(float* to, float value) { *to = value; }
};

// Adds a tile's samples to those of the earlier rounds, and writes the results after the last.
void merge(const Worker& worker, Summary<Floats> summary, Slot slot) {
  const Job& job = worker.job;
  const Tile& tile = worker.tile;
  for (int i = 0; tile.samples < job.samples && i < slot.units; ++i) {
    Summary<float> one{summary.mean[i], summary.std[i], summary.entropy[i]};
    add_round<ResultMemory>(job, tile, slot.at + i, one);
    summary.mean[i] = one.mean;
    summary.std[i] = one.std;
    summary.entropy[i] = one.entropy;
  }
  if (!job.ends_with(tile)) return;
  write_results<Math>(job, summary, [&](float* field, Floats values) {
    store(field + slot.at, values, slot.units);
  });
}

void reduce_softmax_entropy(const Worker& worker, int point) {
  const Tile& tile = worker.tile;
  const Results& results = worker.job.results;
  const int64_t at = tile.first_point + point;
  const float* entropies =
      reinterpret_cast<const float*>(worker.shared.entropies) + point * tile.samples;
  double sum = 0;
  for (int sample = 0; sample < tile.samples; ++sample) sum += entropies[sample];
  float mean_entropy = float(sum) / float(tile.samples);
  if (tile.samples < worker.job.samples)
    add_round<ResultMemory>(worker.job, tile, at, mean_entropy);
  if (!worker.job.ends_with(tile)) return;

  const int classes = worker.job.chain.outputs();
  double entropy = 0;
  Floats spread{};
  for (int first = 0; first < classes; first += kLanes) {
    const int64_t from = at * classes + first;
    entropy += lane_sum(entropy_term<Math>(load(results.mean + from, classes - first)));
    spread += load(results.std + from, classes - first);
  }
  results.entropy[at] = float(entropy);
  results.information[at] = mutual_information(float(entropy), mean_entropy, lane_sum(spread));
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
    return worker.team.each_small(worker.groups(),
                                  [&](int group) { write_draws(worker, logits, group); });
  }
  if (worker.plan.relay) {
    Summary<Floats>* summaries = worker.shared.summaries;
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
