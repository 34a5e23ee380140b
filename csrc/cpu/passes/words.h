// Draws a long run of mask words.
//
// Most rates need 8 bits of nearly every word's draws, and more of about one word in ten. A vector
// would go on until its slowest lane is decided. Here all words take their first 8 bits without a
// branch, and the undecided ones are then gathered into vectors of their own.
#pragma once

#include "../../philox.h"
#include "../math.h"

namespace mcdrop::cpu {
namespace {

constexpr int kBatchWords = 512;

// Of some words, one in each lane.
struct Wanted {
  Counter<Words> counter;
  Words bits;
};

template <int... Lane>
MCDROP_INLINE Words gather(const uint32_t* from, const int* places,
                           std::integer_sequence<int, Lane...>) {
  return Words{from[places[Lane]]...};
}

// Fills `keep` with at most kBatchWords words. Each call of next() gives a vector's Wanted.
template <class Next>
MCDROP_INLINE void draw_batch(uint64_t seed, uint32_t threshold, int vectors, Words* keep,
                              Next next) {
  const int quarters = quarters_of(threshold);
  constexpr int kVectors = kBatchWords / kLanes;
  Words indices[kVectors], samples[kVectors], rows[kVectors], sites[kVectors], ties[kVectors];
  uint64_t any_tie[kBatchWords / 64] = {};
  for (int i = 0; i < vectors; ++i) {
    const auto [counter, bits] = next();
    Comparison<Words> so_far{{}, bits};
    quarters > 1 ? so_far.add<Math, 2>(seed, threshold, counter, 0)
                 : so_far.add<Math>(seed, threshold, counter, 0);
    keep[i] = quarters > 2 ? so_far.above : so_far.kept();
    if (quarters <= 2) continue;
    indices[i] = counter.index, samples[i] = counter.sample, rows[i] = counter.row;
    sites[i] = counter.site, ties[i] = so_far.tied;
    any_tie[i * kLanes / 64] |= uint64_t(lane_bits(so_far.tied != 0)) << i * kLanes % 64;
  }

  int places[kBatchWords], count = 0;
  for (int group = 0; group * 64 < vectors * kLanes; ++group) {
    for (uint64_t rest = any_tie[group]; rest; rest &= rest - 1) {
      places[count++] = group * 64 + __builtin_ctzll(rest);
    }
  }
  for (int first = 0; first < count; first += kLanes) {
    const int lanes = least(kLanes, count - first);
    for (int lane = lanes; lane < kLanes; ++lane) places[first + lane] = places[first];
    const auto gathered = [&](const Words* field) {
      return gather(reinterpret_cast<const uint32_t*>(field), places + first, EachLane{});
    };
    const Counter<Words> counter{gathered(indices), gathered(samples), gathered(rows),
                                 gathered(sites)};
    const Words kept = keep_bits_at<Math>(seed, threshold, counter, gathered(ties), 2);
    for (int lane = 0; lane < lanes; ++lane) {
      const unsigned place = places[first + lane];
      keep[place / kLanes][place % kLanes] |= kept[lane];
    }
  }
}

// The same for any number of words. `keep` has room for whole vectors.
template <class Next>
MCDROP_INLINE void draw_words(uint64_t seed, uint32_t threshold, int words, Words* keep,
                              Next next) {
  for (int first = 0; first < words; first += kBatchWords) {
    const int vectors = ceil_div(least(kBatchWords, words - first), kLanes);
    draw_batch(seed, threshold, vectors, keep + first / kLanes, next);
  }
}

}  // namespace
}  // namespace mcdrop::cpu
