// Group and instance normalisation with the channels last. Torch's own takes the variance from a
// sum of squares in that format, which loses its digits where the mean is large.
//
// An image is a flat run of values, whose channels repeat in the same lanes after a *period*.
#pragma once

#include "../../affine.h"
#include "../passes.h"
#include "../vector.h"
#include "threads.h"

namespace mcdrop::cpu {
namespace {

// Of a group's deviations from its first value. In float64 their squares keep enough digits.
struct GroupSums {
  double deviations, squares;
};

class GroupNormaliser {
 public:
  explicit GroupNormaliser(const GroupNorm& job) : job_(job), period_(job.channels) {
    while (period_ % kLanes != 0) period_ += job.channels;
    part_size_ = period_ * greatest(16, least(256, kCachedValues / period_));
  }

  int64_t parts() const { return ceil_div(size(), part_size_); }
  int64_t part_size() const { return part_size_; }
  int period() const { return period_; }

  // `sums` has an entry for each group.
  void sum_part(int64_t image, int64_t part, GroupSums* sums) const {
    const float *values = job_.input + image * size(), *start = values + part * part_size_;
    const int64_t count = least(part_size_, size() - part * part_size_);
    const int rows = int(count / period_);
    for (int group = 0; group < job_.groups; ++group) sums[group] = {};
    const auto add = [&](int place, double terms, double mean, double squares) {
      const int group = place % job_.channels / group_size();
      const double deviation = mean - values[group * group_size()];
      sums[group].deviations += terms * deviation;
      sums[group].squares += squares + terms * deviation * deviation;
    };
    for (int first = 0; first < period_ && rows > 0; first += kLanes) {
      const auto row = [&](int i) { return load(start + int64_t(i) * period_ + first); };
      const Floats pivot = row(0);
      const Floats shift = sum_of(rows, [&](int i) { return row(i) - pivot; }) / float(rows);
      const Floats squares = sum_of(rows, [&](int i) {
        const Floats deviation = row(i) - pivot - shift;
        return deviation * deviation;
      });
      for (int i = 0; i < kLanes; ++i)
        add(first + i, rows, double(pivot[i]) + shift[i], squares[i]);
    }
    for (int i = 0; i < count % period_; ++i) add(i, 1, start[int64_t(rows) * period_ + i], 0);
  }

  // From `sums`, which is [part][group]. Each of the arrays gets a period.
  void find_scaling(int64_t image, const GroupSums* sums, Scaling<float*> scaling) const {
    for (int group = 0; group < job_.groups; ++group) {
      GroupSums all{};
      for (int64_t part = 0; part < parts(); ++part) {
        all.deviations += sums[part * job_.groups + group].deviations;
        all.squares += sums[part * job_.groups + group].squares;
      }
      const double count = double(job_.positions) * group_size(), shift = all.deviations / count;
      const double variance = __builtin_fabs(all.squares / count - shift * shift);
      const double mean = job_.input[image * size() + group * group_size()] + shift;
      for (int channel = group * group_size(); channel < (group + 1) * group_size(); ++channel) {
        const double scale =
            (job_.weight ? job_.weight[channel] : 1) / __builtin_sqrt(variance + job_.epsilon);
        for (int place = channel; place < period_; place += job_.channels) {
          scaling.centre[place] = float(mean);
          scaling.scale[place] = float(scale);
          scaling.shift[place] =
              float((job_.bias ? job_.bias[channel] : 0) - (mean - float(mean)) * scale);
        }
      }
    }
  }

  void scale_part(int64_t image, int64_t part, Scaling<float*> scaling) const {
    const int64_t first = image * size() + part * part_size_;
    const int64_t last = least(first + part_size_, (image + 1) * size());
    int place = 0;
    for (int64_t at = first; at < last; at += kLanes) {
      const int count = int(least<int64_t>(kLanes, last - at));
      const Scaling<Floats> by{load(scaling.centre + place), load(scaling.scale + place),
                               load(scaling.shift + place)};
      store(job_.output + at, scaled(load(job_.input + at, count), by), count);
      place = place + kLanes == period_ ? 0 : place + kLanes;
    }
  }

 private:
  static constexpr int kCachedValues = 4096;

  int64_t size() const { return job_.positions * job_.channels; }
  int group_size() const { return job_.channels / job_.groups; }

  const GroupNorm& job_;
  int period_;
  int64_t part_size_;
};

bool normalise_groups(const GroupNorm& job, int threads) {
  constexpr int64_t kValuesPerThread = 1 << 15;
  const GroupNormaliser normaliser(job);
  const int64_t parts = normaliser.parts(), items = job.images * parts;
  const int64_t grain =
      kValuesPerThread / least(normaliser.part_size(), job.positions * job.channels);
  auto* sums = static_cast<GroupSums*>(malloc(items * job.groups * sizeof(GroupSums)));
  if (!sums) return false;
  in_parallel(items, grain, threads, [&](int64_t first, int64_t last) {
    for (int64_t item = first; item < last; ++item) {
      normaliser.sum_part(item / parts, item % parts, sums + item * job.groups);
    }
  });
  const auto take = [&](Arena& arena) {
    const auto period = [&] { return arena.take<float>(normaliser.period()); };
    return Scaling<float*>{period(), period(), period()};
  };
  const bool had_memory = in_parallel_with_memory(
      items, grain, threads, take, [&](Scaling<float*> scaling, int64_t first, int64_t last) {
        for (int64_t item = first; item < last; ++item) {
          const int64_t image = item / parts;
          if (item == first || item % parts == 0) {
            normaliser.find_scaling(image, sums + image * parts * job.groups, scaling);
          }
          normaliser.scale_part(image, item % parts, scaling);
        }
      });
  free(sums);
  return had_memory;
}

}  // namespace
}  // namespace mcdrop::cpu
