// Shares a pass among torch's threads.
#pragma once

#include <omp.h>

#include "../../portable.h"

namespace mcdrop::cpu {
namespace {

// Calls body(first, last) for one run of the items on each thread. A thread is only worth waking
// for `grain` items or more.
template <class Body>
MCDROP_INLINE void in_parallel(int64_t count, int64_t grain, int threads, Body body) {
  const int64_t worthwhile = count / greatest<int64_t>(grain, 1);
  if (threads == 1 || worthwhile < 2) return body(int64_t{0}, count);
  // The whole team meets, since libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads)
  {
    const int64_t size = ceil_div(count, least<int64_t>(worthwhile, omp_get_num_threads()));
    const int64_t first = size * omp_get_thread_num();
    if (first < count) body(first, least(count, first + size));
  }
}

}  // namespace
}  // namespace mcdrop::cpu
