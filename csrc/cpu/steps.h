// Dropout, activations and affines, on 32 units of a group at a time while they are in L1.
#pragma once

#include "../activations.h"
#include "../affine.h"
#include "../philox.h"
#include "math.h"
#include "transpose.h"
#include "workspace.h"

namespace mcdrop::cpu {
namespace {

void identify_instances(const Worker& worker) {
  const Tile& tile = worker.tile;
  int point = 0, sample = 0;  // of the group's first lane
  for (int group = 0; group < worker.groups(); ++group) {
    const Words lanes = lane_numbers(EachLane{});
    Identity<Words> who{};
    // Each point that reaches into the group claims the lanes from its first sample on.
    for (int start = -sample;; start += tile.samples, ++point) {
      const auto one = worker.job.identity(tile.first_point + point, tile.first_sample - start);
      const auto own = Ints(lanes) >= start;
      who = {own ? lanes + one.sample : who.sample, own ? splat(one.row) : who.row,
             own ? splat(one.position) : who.position};
      sample = kLanes - start;
      if (sample <= tile.samples) break;
    }
    if (sample == tile.samples) sample = 0, ++point;
    worker.own.identities[group] = who;
  }
}

// Where a layer's values go, and what is done to them on the way.
struct Target {
  Activations buffer;
  int width;
  Span steps;
  bool mark_live;  // whether the next product may read the buffer's live bits
};

void apply_affine(const Affine& affine, float epsilon, int first_unit, int units, Floats* values) {
  for (int first = 0; first < units; first += kLanes) {
    const int count = least(kLanes, units - first);
    const auto [centre, scale, shift] = scaling_of<Math>(affine, epsilon, [&](const float* array) {
      return load(array + first_unit + first, count);
    });
    for (int i = 0; i < count; ++i) {
      values[first + i] = scaled(values[first + i], Scaling<float>{centre[i], scale[i], shift[i]});
    }
  }
}

constexpr int kRun = 8;

// Replaces each of the `padded` values by change(value), from the last to the first. With `Mark`,
// returns a bit for each that is then not zero.
template <bool Mark, class Change>
MCDROP_INLINE Words change_each(Floats* values, int padded, Change change) {
  Words live{};
  for (int unit = padded; unit > 0; unit -= kRun) {
    Words run{};
    MCDROP_UNROLL
    for (int i = 1; i <= kRun; ++i) {
      const Floats value = values[unit - i] = change(values[unit - i]);
      if (Mark) run += run - Words(value != 0.0f);
    }
    live = live << kRun | run;
  }
  return live;
}

// A dropout, with a ReLU before it in the same pass if asked.
template <bool Relu, bool Mark>
MCDROP_INLINE Words drop(Floats* values, int padded, Words keep, float rescale) {
  keep <<= kWordUnits - padded;
  return change_each<Mark>(values, padded, [&](Floats value) {
    const Words factor = Words(Ints(keep) >> 31) & Words(splat(rescale));
    keep += keep;
    // A product and not a choice, so that NaN survives being dropped, as it does in torch.
    return (Relu ? at_least(value, Floats{}) : value) * Floats(factor);
  });
}

MCDROP_INLINE bool is_relu(const Step& step) {
  return step.kind == StepKind::activation && step.activation == Activation::relu;
}

// To one word of a layer of `width` units. `values` is padded with zeros to a whole run.
// apply_other(step, units) takes the forks, joins and adds. With `mark_live`, returns a bit for
// each value that is not zero.
template <class ApplyOther>
MCDROP_INLINE Words apply_steps(const Chain& chain, Span steps, const RoundKeys& seed,
                                const Identity<Words>& who, int width, int word, Floats* values,
                                bool mark_live, ApplyOther apply_other) {
  const int units = least(kWordUnits, width - word * kWordUnits);
  const int padded = round_up(units, kRun);
  for (int unit = units; unit < padded; ++unit) values[unit] = Floats{};

  for (int index = steps.first; index < steps.last; ++index) {
    const bool relu = is_relu(chain.steps[index]) && index + 1 < steps.last &&
                      chain.steps[index + 1].is_dropout();
    const Step& step = chain.steps[index += relu];
    if (step.is_dropout()) {
      const Words keep =
          keep_bits<Math>(seed, step.site, who, width, word, splat(unit_bits(width, word)));
      if (mark_live && index + 1 == steps.last) {
        return relu ? drop<true, true>(values, padded, keep, step.value)
                    : drop<false, true>(values, padded, keep, step.value);
      }
      relu ? drop<true, false>(values, padded, keep, step.value)
           : drop<false, false>(values, padded, keep, step.value);
    } else if (step.kind == StepKind::activation) {
      for (int unit = 0; unit < padded; unit += kRun) {
        activate<Math, kRun>(step.activation, step.value, values + unit);
      }
    } else if (step.kind == StepKind::affine) {
      apply_affine(chain.affines[step.affine], step.value, word * kWordUnits, units, values);
    } else {
      apply_other(step, units);
    }
  }
  return mark_live ? change_each<true>(values, padded, [](Floats value) { return value; })
                   : Words{};
}

// A group's rows of the input or of an addend, from the unit `first`.
MCDROP_INLINE Rows operand_rows(const Worker& worker, const void* operand, bool sampled,
                                Dtype dtype, int width, int group, int first) {
  Rows rows;
  worker.each_row(group, sampled, [&](int lane, int64_t row) {
    rows.start[lane] =
        static_cast<const char*>(operand) + (row * width + first) * element_bytes(dtype);
  });
  return rows;
}

// A fork, a join or an add, on a group's `units` from `first`.
__attribute__((noinline)) void apply_residual(const Worker& worker, const Target& target,
                                              const Step& step, int group, int first, int units) {
  const Chain& chain = worker.job.chain;
  Floats added[kWordUnits], *values = target.buffer.at(group, first);
  Floats* other = step.kind == StepKind::add ? added : worker.shared.remembered.at(group, first);
  if (step.kind == StepKind::fork) {
    for (int unit = 0; unit < units; ++unit) other[unit] = values[unit];
    return;
  }
  if (step.kind == StepKind::add) {
    const auto [addend, sampled] = chain.addends[step.addend];
    const Rows rows =
        operand_rows(worker, addend, sampled, chain.dtype, target.width, group, first);
    transpose(chain.dtype, rows, units, added, 1);
  }
  for (int unit = 0; unit < units; ++unit) values[unit] += other[unit];
}

void apply_steps(const Worker& worker, const Target& target, int group, int word) {
  Floats* values = target.buffer.at(group, word * kWordUnits);
  const Words live =
      apply_steps(worker.job.chain, target.steps, worker.seed, worker.own.identities[group],
                  target.width, word, values, target.mark_live, [&](const Step& step, int units) {
                    apply_residual(worker, target, step, group, word * kWordUnits, units);
                  });
  if (target.mark_live) *target.buffer.live_at(group, word) = live & unit_bits(target.width, word);
}

// Gives every instance its own copy of its input.
void expand_inputs(const Worker& worker, const Target& target) {
  const Job& job = worker.job;
  const int bytes = element_bytes(job.input_dtype), words = ceil_div(target.width, kWordUnits);
  const int parts = least(words, ceil_div(worker.team.size, worker.groups()));
  worker.team.each_small(worker.groups() * parts, [&](int item) {
    const int group = item / parts;
    const Range own = share(words, parts, item % parts);
    Rows rows = operand_rows(worker, job.input, job.chain.sampled_input, job.input_dtype,
                             target.width, group, own.first * kWordUnits);
    for (int word = own.first; word < own.last; ++word) {
      const int first = word * kWordUnits, units = least(kWordUnits, target.width - first);
      transpose(job.input_dtype, rows, units, target.buffer.at(group, first), 1);
      for (const char*& row : rows.start) row += units * bytes;
      apply_steps(worker, target, group, word);
    }
  });
}

}  // namespace
}  // namespace mcdrop::cpu
