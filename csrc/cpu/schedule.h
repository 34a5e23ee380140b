// Deals a job's tiles to the threads, and ends a long job when the caller is interrupted.
#pragma once

#include <omp.h>
#include <sched.h>

#include "kernel.h"
#include "workspace.h"

namespace mcdrop::cpu {
namespace {

class Schedule {
 public:
  Schedule(const Job& job, const Plan& plan, bool (*is_interrupted)())
      : plan_(plan),
        is_interrupted_(is_interrupted),
        rounds_(plan.tiling.rounds(job)),
        blocks_(plan.tiling.blocks(job)) {}

  bool was_interrupted() const { return read(last_) != kNever; }

  // Every thread calls this. body(block, round, await_turn) runs one tile.
  template <class Body>
  void run(int thread, Body body) {
    // A team takes every tile together. Other threads claim one tile, or all rounds of a block.
    const bool together = plan_.team > 1;
    const int64_t claim = plan_.relay ? 1 : rounds_;
    for (int64_t first = 0;; first += claim) {
      if (!together) first = __atomic_fetch_add(&claimed_, claim, __ATOMIC_RELAXED);
      if (first / rounds_ >= blocks_) return;
      for (int64_t tile = first; tile < first + claim; ++tile) {
        // The others learn of it at the barriers in this tile, so a team ends after the same one.
        if (thread == 0 && !was_interrupted() && is_due() && is_interrupted_()) {
          __atomic_store_n(&last_, together ? tile : -1, __ATOMIC_RELAXED);
        }
        if (tile > read(last_)) return;
        bool merged = false;
        body(tile / rounds_, int(tile % rounds_), [&] {
          while (read(merged_) != tile && !was_interrupted()) sched_yield();
          merged = true;
        });
        if (merged) __atomic_store_n(&merged_, tile + 1, __ATOMIC_RELEASE);
      }
    }
  }

 private:
  static constexpr int64_t kNever = INT64_MAX;
  static constexpr double kSecondsBetweenChecks = 0.1;

  static int64_t read(const int64_t& value) { return __atomic_load_n(&value, __ATOMIC_ACQUIRE); }

  bool is_due() {
    const double now = omp_get_wtime();
    if (now < checked_ + kSecondsBetweenChecks) return false;
    checked_ = now;
    return true;
  }

  const Plan& plan_;
  bool (*is_interrupted_)();
  int64_t rounds_, blocks_, last_ = kNever;
  double checked_ = omp_get_wtime();
  alignas(64) int64_t claimed_ = 0;
  alignas(64) int64_t merged_ = 0;
};

}  // namespace
}  // namespace mcdrop::cpu
