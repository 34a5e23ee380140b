// Cuts a chunk into blocks that fit a cache, and reads them whatever the chunk's strides.
//
// A block has `lines` of `length` values, and vectors run along the lines. A sample of it is read
// into a *plane* of floats.
//
//   shape of the chunk                         lines        along a line
//   several inner points, or no softmax        the classes  some inner points
//   a softmax on the last axis, few classes    the classes  some outer points
//   a softmax on the last axis, many classes   one          the classes of one point
#pragma once

#include "../../chunk.h"
#include "../transpose.h"

namespace mcdrop::cpu {
namespace {

struct Block {
  int64_t input, result, point;  // where it starts, in the values, the results and their entropies
  int length;

  MCDROP_INLINE int vectors() const { return ceil_div(length, kLanes); }
  MCDROP_INLINE int lanes(int vector) const { return least(kLanes, length - vector * kLanes); }
};

class Blocks {
 public:
  int lines, longest;
  bool classes_are_lanes;

  explicit Blocks(const Chunk& chunk) {
    constexpr int kFewClasses = 32, kPlaneFloats = 4096, kShortest = 16, kLongest = 512;
    const ChunkAxes &sizes = chunk.sizes, &strides = chunk.strides;
    const int classes = int(sizes.classes);
    const bool last = chunk.output == Output::softmax && sizes.inner == 1;
    classes_are_lanes = last && (classes > kFewClasses || 2 * sizes.outer < kLanes);
    lines = classes_are_lanes ? 1 : classes;
    if (classes_are_lanes) {
      slabs_ = {sizes.outer, strides.outer, classes};
      across_ = {1, 0, 0};
      along_ = {classes, strides.classes, 1};
    } else if (last) {
      slabs_ = {1, 0, 0};
      across_ = {classes, strides.classes, 1};
      along_ = {sizes.outer, strides.outer, classes};
    } else {
      slabs_ = {sizes.outer, strides.outer, classes * sizes.inner};
      across_ = {classes, strides.classes, sizes.inner};
      along_ = {sizes.inner, strides.inner, 1};
    }
    const int fitting = least(kLongest, round_up(kPlaneFloats / lines + 1, kShortest));
    longest = classes_are_lanes ? classes : int(least<int64_t>(fitting, along_.size));
    in_slab_ = ceil_div<int64_t>(along_.size, longest);
  }

  MCDROP_INLINE int64_t count() const { return slabs_.size * in_slab_; }

  MCDROP_INLINE Block operator[](int64_t index) const {
    const int64_t slab = index / in_slab_, first = index % in_slab_ * longest;
    return {slab * slabs_.input + first * along_.input,
            slab * slabs_.result + first * along_.result,
            classes_are_lanes ? slab : slab * along_.size + first,
            int(least<int64_t>(longest, along_.size - first))};
  }

  // Fills a plane, [lines][vectors], from a sample's values. Spare lanes get finite values or
  // copies of the block's own.
  template <class Element>
  MCDROP_INLINE void read(const Element* sample, const Block& block, Floats* plane) const {
    constexpr int64_t kBytes = sizeof(Element);
    const char* start = reinterpret_cast<const char*>(sample + block.input);
    const int vectors = block.vectors(), whole = block.length / kLanes;
    if (along_.input == 1) {
      for (int line = 0; line < lines; ++line, start += across_.input * kBytes, plane += vectors) {
        for (int i = 0; i < whole; ++i) {
          plane[i] = load_elements<Element>(start + i * kLanes * kBytes, kLanes);
        }
        if (whole == vectors) continue;
        plane[whole] = load_elements<Element>(start + whole * kLanes * kBytes, block.lanes(whole));
      }
      return;
    }
    const int64_t step = along_.input * kBytes;
    const int together = across_.input == 1 ? lines : 1;
    for (int i = 0; i < vectors; ++i, start += kLanes * step) {
      for (int line = 0; line < lines; line += together) {
        const Rows rows = strided_rows(start + line * across_.input * kBytes, step, block.lanes(i));
        transpose<Element>(rows, together, plane + line * vectors + i, vectors);
      }
    }
  }

  // Writes one vector of a plane to its place in a field of the results.
  MCDROP_INLINE void write(float* field, const Block& block, int line, int vector, int lanes,
                           Floats values) const {
    float* to = field + block.result + line * across_.result + vector * kLanes * along_.result;
    if (along_.result == 1) return store(to, values, lanes);
    for (int i = 0; i < lanes; ++i) to[i * along_.result] = values[i];
  }

  // Where that vector's running sums wait: side by side, among the block's own results.
  MCDROP_INLINE int64_t carried_at(const Block& block, int line, int vector, int lanes) const {
    const int64_t line_stride = along_.result == 1 ? across_.result : lanes;
    return block.result + line * line_stride + vector * kLanes * along_.result;
  }

 private:
  struct Axis {
    int64_t size, input, result;  // the last two are strides
  };

  Axis slabs_, across_, along_;
  int64_t in_slab_;
};

}  // namespace
}  // namespace mcdrop::cpu
