// The threads that work on one tile: all of them on a wide head, each by itself on a narrow one.
#pragma once

#include "../portable.h"

namespace mcdrop::cpu {
namespace {

struct Team {
  int size;

  // Shares out the items, and returns when all are done. Every member must call it.
  template <class Body>
  MCDROP_INLINE void each(int count, Body body) const {
    if (size == 1) {
      for (int item = 0; item < count; ++item) body(item);
      return;
    }
#pragma omp for schedule(dynamic)
    for (int item = 0; item < count; ++item) body(item);
  }

  // The same for items so small that each member takes one run of them.
  template <class Body>
  MCDROP_INLINE void each_small(int count, Body body) const {
    if (size == 1) {
      for (int item = 0; item < count; ++item) body(item);
      return;
    }
#pragma omp for schedule(static)
    for (int item = 0; item < count; ++item) body(item);
  }
};

struct Range {
  int first, last;

  MCDROP_INLINE int size() const { return last - first; }
};

// Part `index` of `total` items, cut into parts that differ by at most one.
MCDROP_INLINE Range share(int total, int parts, int index) {
  return {int(int64_t(total) * index / parts), int(int64_t(total) * (index + 1) / parts)};
}

}  // namespace
}  // namespace mcdrop::cpu
