// Shares a pass among torch's threads.
#pragma once

#include <omp.h>

#include <cstdlib>

#include "../../chain.h"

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

// The same with body(own, first, last), where `own` is what take(arena) makes of the thread's
// memory. Returns whether there was enough.
template <class Take, class Body>
MCDROP_INLINE bool in_parallel_with_memory(int64_t count, int64_t grain, int threads, Take take,
                                           Body body) {
  Arena needed{nullptr};
  take(needed);
  bool had_memory = true;
  in_parallel(count, grain, threads, [&](int64_t first, int64_t last) {
    Arena arena{static_cast<char*>(aligned_alloc(128, needed.bytes))};
    if (!arena.base) return __atomic_store_n(&had_memory, false, __ATOMIC_RELAXED);
    body(take(arena), first, last);
    free(arena.base);
  });
  return had_memory;
}

}  // namespace
}  // namespace mcdrop::cpu
