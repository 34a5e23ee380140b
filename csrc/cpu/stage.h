// The way into the library route's moments kernel: from rows as torch's products have them, through
// a bias and the steps, to logits with instances as lanes.
#pragma once

#include "../stage.h"
#include "steps.h"

namespace mcdrop::cpu {
namespace {

// The instances in a vector's lanes.
struct Group {
  Rows rows;  // of the stage's input
  Identity<Words> who;
};

// Group `index` of `part`, which lies within the stage's tile. Spare lanes repeat the last
// instance.
template <class Element>
MCDROP_INLINE Group group_of(const Stage& stage, const Tile& part, int index) {
  const Tile& tile = stage.tile;
  Group group{};
  int point = index * kLanes / part.samples, sample = index * kLanes % part.samples;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int in_tile = int(part.first_point - tile.first_point) + point;
    const int instance = in_tile * tile.samples + part.first_sample - tile.first_sample + sample;
    const auto one = stage.job.identity(part.first_point + point, part.first_sample + sample);
    group.rows.start[lane] =
        reinterpret_cast<const char*>(stage.input_row<Element>(in_tile, instance));
    group.who.sample[lane] = one.sample;
    group.who.row[lane] = one.row;
    group.who.position[lane] = one.position;
    if (sample + 1 < part.samples) {
      ++sample;
    } else if (point + 1 < part.points) {
      sample = 0, ++point;
    }
  }
  return group;
}

// Fills `values` with one word of a group's units, after the bias and the steps.
template <class Element>
MCDROP_INLINE void read_word(const Stage& stage, const RoundKeys& seed, const Group& group,
                             int word, Floats* values) {
  const int first = word * kWordUnits, units = least(kWordUnits, stage.width() - first);
  Rows rows = group.rows;
  for (const char*& row : rows.start) row += first * sizeof(Element);
  transpose<Element>(rows, units, values, 1);
  if (stage.bias) {
    Floats bias[kWordVectors];
    read_elements(stage.job.chain.dtype, stage.bias, first, units, bias);
    for (int unit = 0; unit < units; ++unit) values[unit] += bias[unit / kLanes][unit % kLanes];
  }
  const Chain& chain = stage.job.chain;
  apply_steps(chain, chain.entry, seed, group.who, stage.width(), word, values, false,
              [](const Step&, int) {});
}

// Calls body(group, word) for the words of part `item % parts` of group `item / parts`.
template <class Element, class Body>
MCDROP_INLINE void each_word(const Stage& stage, const Tile& tile, int item, int parts, Body body) {
  const Group group = group_of<Element>(stage, tile, item / parts);
  const Range words = share(ceil_div(stage.width(), kWordUnits), parts, item % parts);
  for (int word = words.first; word < words.last; ++word) body(group, word);
}

// The moments kernel's first half, for the worker's part of the stage's tile.
void read_logits(const Worker& worker, const Stage& stage, const Activations& logits) {
  const int words = ceil_div(stage.width(), kWordUnits);
  const int parts = least(words, ceil_div(worker.team.size, worker.groups()));
  with_element(stage.job.chain.dtype, [&](auto element) {
    using Element = decltype(element);
    worker.team.each_small(worker.groups() * parts, [&](int item) {
      each_word<Element>(stage, worker.tile, item, parts, [&](const Group& group, int word) {
        read_word<Element>(stage, worker.seed, group, word,
                           logits.at(item / parts, word * kWordUnits));
      });
    });
  });
}

}  // namespace
}  // namespace mcdrop::cpu
