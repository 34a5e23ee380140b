// From samples to a job's results, for both devices.
//
// A tile's samples are summarised in float32, after scaling by a power of two so that their squares
// neither overflow nor underflow. The rounds of a longer job are then merged in float64, since a
// float32 sum stops moving after some millions of them.
#pragma once

#include <cstring>

#include "chain.h"
#include "entropy.h"

namespace mcdrop {

// The caller keeps the count, since many of these share one.
template <class Real>
struct Moments {
  Real mean;
  Real squares;  // the sum of squared deviations from the mean

  // Chan's rule, where `other_count` is positive. Infinities act on the mean as they do on a sum.
  // They leave `squares` at zero if all the values are the same one, and make it NaN otherwise.
  template <class Count>
  MCDROP_INLINE void merge(Count count, const Moments& other, Count other_count) {
    const Count share = other_count / (count + other_count);
    const Real zero{}, deviation = other.mean - mean;
    const Real poison = deviation - deviation;  // NaN unless both means are finite
    const Real between =
        mean == other.mean ? zero : deviation * (count * share) * deviation + poison;
    const Moments both{poison == zero ? mean + deviation * share : mean + other.mean,
                       squares + (other.squares + between)};
    *this = count == 0 ? other : both;
  }
};

// Of some samples of one output.
template <class Real>
struct Summary {
  Real mean, std;
  Real entropy;  // the samples' mean entropy, for a sigmoid
};

// The moments of values that have been divided by `unit`, a power of two near the largest of them.
template <class Math, class Real = typename Math::Real>
struct ScaledMoments {
  Moments<Real> moments;
  Real unit;

  // With no values yet, and room for any up to the magnitude of `largest`.
  static MCDROP_DEVICE ScaledMoments up_to(Real largest) {
    // Within these bounds, both the unit and its reciprocal are normal numbers.
    const Real low = Real{} + 0x1p-126f, high = Real{} + 0x1p126f;
    const Real power = Math::power_of_two(largest);
    const Real bounded = power < low ? low : power > high ? high : power;
    return {Moments<Real>{}, bounded};
  }

  MCDROP_DEVICE Real scale() const { return Math::invert_power_of_two(unit); }

  // Adds a value to `count` others.
  MCDROP_DEVICE void add(float count, Real value) {
    grow_to(up_to(value).unit);
    moments.merge(count, {value * scale(), Real{}}, 1.0f);
  }

  MCDROP_DEVICE void merge(float count, ScaledMoments other, float other_count) {
    grow_to(other.unit);
    other.grow_to(unit);
    moments.merge(count, other.moments, other_count);
  }

  MCDROP_DEVICE Summary<Real> summary(float count, Real entropy) const {
    return {moments.mean * unit, Math::sqrt(moments.squares * (1.0f / count)) * unit, entropy};
  }

 private:
  // An infinite mean already has the highest unit, so it never meets a ratio of zero.
  MCDROP_DEVICE void grow_to(Real wanted) {
    const Real before = unit;
    unit = wanted > unit ? wanted : unit;
    const Real ratio = before * scale();
    moments = {moments.mean * ratio, moments.squares * ratio * ratio};
  }
};

// A float64 that waits for the next round in the bits of two results, which are not due until the
// last. So a kernel needs no memory of its own for running sums. `Memory` reads and writes a float.
template <class Memory>
struct Carried {
  float *first, *second;

  MCDROP_DEVICE double read() const {
    const float halves[2] = {Memory::read(first), Memory::read(second)};
    double value;
    memcpy(&value, halves, sizeof value);
    return value;
  }

  MCDROP_DEVICE void write(double value) const {
    float halves[2];
    memcpy(halves, &value, sizeof value);
    Memory::write(first, halves[0]);
    Memory::write(second, halves[1]);
  }
};

// Adds the mean entropy of a tile's samples to the earlier rounds of entry `at` of the entropies.
// After the last round, `entropy` is the mean over all the samples. A job of one round can skip it.
template <class Memory>
MCDROP_DEVICE void add_round(const Job& job, const Tile& tile, int64_t at, float& entropy) {
  const Carried<Memory> carried{job.results.entropy + at, job.results.information + at};
  const double sum = double(entropy) * tile.samples + (tile.first_sample ? carried.read() : 0.0);
  if (!job.ends_with(tile)) return carried.write(sum);
  entropy = float(sum / job.samples);
}

// The same for all of the summary of output `at`.
template <class Memory>
MCDROP_DEVICE void add_round(const Job& job, const Tile& tile, int64_t at,
                             Summary<float>& summary) {
  const Results& results = job.results;
  if (job.output == Output::sigmoid) add_round<Memory>(job, tile, at, summary.entropy);
  const Carried<Memory> mean{results.mean + at, results.optimistic + at};
  const Carried<Memory> squares{results.std + at, results.pessimistic + at};
  Moments<double> all{};
  if (tile.first_sample) all = {mean.read(), squares.read()};
  all.merge(double(tile.first_sample),
            {summary.mean, double(summary.std) * summary.std * tile.samples}, double(tile.samples));
  if (job.ends_with(tile)) {
    summary.mean = float(all.mean);
    summary.std = float(__builtin_sqrt(all.squares / job.samples));
  } else {
    mean.write(all.mean);
    squares.write(all.squares);
  }
}

// Calls write(field, value) for each result that follows from the summary of all the samples.
// `job` is a Job or a Chunk.
template <class Math, class Work, class Write, class Real = typename Math::Real>
MCDROP_DEVICE void write_results(const Work& job, const Summary<Real>& summary, Write write) {
  const Results& results = job.results;
  const Real mean = summary.mean;
  const Real std = mean == mean ? summary.std : mean;  // a lone NaN has met no other value
  write(results.mean, mean);
  write(results.std, std);
  write(results.optimistic, mean + job.margin * std);
  write(results.pessimistic, mean - job.margin * std);
  if (job.output != Output::sigmoid) return;
  const Real entropy = binary_entropy<Math>(mean);
  write(results.entropy, entropy);
  write(results.information, mutual_information(entropy, summary.entropy, std));
}

}  // namespace mcdrop
