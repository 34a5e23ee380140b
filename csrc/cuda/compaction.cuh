// Skips the first layer's inputs that are zero, which all samples of a point have in common.
//
// Each point's live inputs are packed together, and a tile of its samples gathers the matching rows
// of a transposed copy of the weights. Whether that pays depends on the input, so the grid decides.
#pragma once

#include "pipeline.cuh"
#include "steps.cuh"

namespace mcdrop::cuda {

// A warp for each point, and a lane for each word.
template <class Element>
MCDROP_DEVICE void list_live_inputs(const Context& context, const Compaction& lists) {
  for (int point = GridTeam::warp(); point < context.tile.points; point += GridTeam::warps()) {
    uint16_t* order = lists.order_of(point);
    int count = 0;
    for (int first = 0; first < lists.words; first += kWarpLanes) {
      const int word = first + lane_index();
      uint32_t live = 0;
      MCDROP_UNROLL
      for (int unit = 0; unit < kWordUnits; unit += kRunUnits) {
        const Run run = context.load_input<Element>(point, 0, word * kWordUnits + unit);
        MCDROP_UNROLL
        for (const float value : run.at) live = live >> 1 | uint32_t(value != 0) << 31;
      }
      int through = count_bits(live);
      for (int distance = 1; distance < kWarpLanes; distance *= 2) {
        const int below = shuffle(through, greatest(0, lane_index() - distance));
        if (lane_index() >= distance) through += below;
      }
      int rank = count + through - count_bits(live);
      count += shuffle(through, kWarpLanes - 1);
      if (word < lists.words) store(lists.live + point * lists.words + word, {live, rank});
      for (; live != 0; live &= live - 1) {
        store(order + rank++, uint16_t(word * kWordUnits + count_bits(~live & (live - 1))));
      }
    }
    // The last slice meets zeros, so any rows will do for it.
    if (count + lane_index() < round_up(count, kWordUnits)) {
      store(order + count + lane_index(), uint16_t{});
    }
    if (lane_index() == 0) store(lists.counts + point, count);
  }
}

// Every thread comes to the same answer.
MCDROP_DEVICE bool compaction_pays(const Context& context, const Compaction& lists) {
  int live = 0;
  for (int point = lane_index(); point < context.tile.points; point += kWarpLanes) {
    live += load(lists.counts + point) + kWordUnits;
  }
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    live += shuffle(live, lane_index() ^ distance);
  }
  return compaction_pays(context.tile, context.job.chain.inputs, live);
}

// Each lane takes a whole sector of one output's row, so that both sides use all that they move.
template <class Element>
MCDROP_DEVICE void transpose_weights(const Layer& layer, Matrix from, Matrix to) {
  constexpr int kChunkUnits = kChunkBytes / sizeof(Element);
  const int outputs = round_up(layer.outputs, kWordUnits);
  each_lane<GridTeam>(outputs * ceil_div(layer.inputs, 2 * kChunkUnits), [&](int item) {
    const int output = item % outputs, first = item / outputs * 2 * kChunkUnits;
    Vector<Element, kChunkUnits> chunks[2] = {};
    MCDROP_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int input = first + i * kChunkUnits;
      if (output >= layer.outputs || input >= layer.inputs) continue;
      chunks[i] =
          load(reinterpret_cast<decltype(+chunks)>(from.at(output, input * sizeof(Element))));
    }
    MCDROP_UNROLL
    for (int i = 0; i < 2 * kChunkUnits; ++i) {
      if (first + i >= layer.inputs) continue;
      store(reinterpret_cast<Element*>(to.at(first + i)) + output,
            chunks[i / kChunkUnits].at[i % kChunkUnits]);
    }
  });
}

// Writes each instance's masked live inputs side by side. A warp takes one word of 32 samples: a
// lane draws the mask of one sample, and then stands for one unit. An extra word adds the padding.
template <class Element>
MCDROP_DEVICE void write_live_inputs(const Context& context, const Compaction& lists, Matrix to) {
  const Job& job = context.job;
  const Tile& tile = context.tile;
  const Step& dropout = job.chain.steps[job.chain.entry.first];
  const int words = lists.words + 1, groups = ceil_div(tile.samples, kWarpLanes);
  for (int item = GridTeam::warp(); item < tile.points * groups * words;
       item += GridTeam::warps()) {
    const int word = item % words, point = item / words / groups;
    const int first_sample = item / words % groups * kWarpLanes;
    const int first = point * tile.samples + first_sample;
    LiveWord live;
    uint32_t own_keep = 0;
    if (word < lists.words) {
      live = load(lists.live + point * lists.words + word);
      own_keep = keep_bits<Math>(load(job.seed), dropout.site,
                                 context.identity(point, first + lane_index()), job.chain.inputs,
                                 word, live.bits);
    } else {
      const int count = load(lists.counts + point);
      live = {(1u << (round_up(count, kWordUnits) - count)) - 1, count};
    }
    const uint32_t own = 1u << lane_index();
    const int64_t at = (tile.first_point + point) * job.chain.inputs + word * kWordUnits;
    const bool is_input = word < lists.words && live.bits & own;
    const float value = is_input ? load_element<Element>(job.input, at + lane_index()) : 0.0f;
    const Element kept = narrowed<Element>(value * dropout.value);
    const Element dropped = narrowed<Element>(value * 0.0f);  // NaN survives, as it does in torch
    char* next = to.at(first, (live.rank + count_bits(live.bits & (own - 1))) * sizeof(Element));
    for (int sample = 0; sample < least(kWarpLanes, tile.samples - first_sample); ++sample) {
      const uint32_t keep = shuffle(own_keep, sample);
      if (live.bits & own) store(reinterpret_cast<Element*>(next), keep & own ? kept : dropped);
      next += to.pitch;
    }
  }
}

// Feeds the weights of one point's live inputs, a row for each. A warp copies whole rows.
template <class Shape>
class GatherFeed {
 public:
  MCDROP_DEVICE GatherFeed(Matrix transposed, const uint16_t* order, int first_output)
      : order_(reinterpret_cast<const Inputs*>(order) + warp_index()), inputs_(load(order_)) {
    const int byte = first_output * sizeof(Element) + lane_index() * kChunkBytes;
    // Columns past the end repeat the last ones. Their sums are never used.
    rows_ = {transposed.at(0, least(byte, transposed.pitch - kChunkBytes)), transposed.pitch};
  }

  MCDROP_DEVICE void copy(char* stage) {
    MCDROP_UNROLL
    for (int i = 0; i < kWarpRows; ++i) {
      copy_async(stage + place(warp_index() * kWarpRows + i, lane_index()), rows_.at(inputs_.at[i]),
                 true);
    }
    // A slice ahead, so that the next copies do not wait for it.
    inputs_ = load(order_ += kWarps);
  }

  MCDROP_DEVICE void load_step(uint32_t (&b)[Shape::kAcross / 2][4], const char* stage,
                               int step) const {
    const char* rows = stage + step * kStepRows * kRowBytes;
    MCDROP_UNROLL
    for (int i = 0; i < Shape::kAcross / 2; ++i) {
      if constexpr (sizeof(Element) == 2) {
        load_matrices_transposed(b[i], rows + (own_ ^ i * 2 * kChunkBytes));
      } else {  // there is no transposing load for 32-bit elements
        MCDROP_UNROLL
        for (int j = 0; j < 4; ++j) {
          const int offset = (own_ ^ (2 * i + j / 2) * 2 * kChunkBytes) + j % 2 * 4 * kRowBytes;
          b[i][j] = load(reinterpret_cast<const uint32_t*>(rows + offset));
        }
      }
    }
  }

 private:
  using Element = typename Shape::Element;
  static constexpr int kRowBytes = Shape::kColumns * sizeof(Element);
  static constexpr int kStepRows = kStepBytes / sizeof(Element), kWarpRows = 2 * kStepRows / kWarps;
  static_assert(kRowBytes == kWarpLanes * kChunkBytes);
  static_assert(Shape::kWarpColumns * sizeof(Element) == 8 * kChunkBytes);
  using Inputs = Vector<uint16_t, kWarpRows>;

  // The rows that one load reads are turned to different banks.
  static MCDROP_DEVICE int place(int row, int chunk) {
    const int turn = sizeof(Element) == 2 ? row & 7 : (row & 3) * 2;
    return row * kRowBytes + (chunk ^ turn) * kChunkBytes;
  }

  static MCDROP_DEVICE int own_offset() {
    const int lane = lane_index(), chunk = Shape::warp_column() * sizeof(Element) / kChunkBytes;
    return sizeof(Element) == 2 ? place(lane % 16, chunk + lane / 16)
                                : place(lane % 4, chunk + lane / 16) + lane / 4 % 4 * 4;
  }

  const Inputs* order_;
  Inputs inputs_;
  Matrix rows_;
  int own_ = own_offset();
};

}  // namespace mcdrop::cuda
