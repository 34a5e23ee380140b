// Masks alone. Lanes are consecutive words, across rows, sites and samples, so none is idle
// however narrow a row is.
#pragma once

#include "odometer.h"
#include "threads.h"
#include "words.h"

namespace mcdrop::cpu {
namespace {

// The low eight bits, each in a byte of its own.
MCDROP_INLINE uint64_t spread_bits(uint32_t bits) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  return ((((bits & 0xFF) * kOnes & 0x8040201008040201) + 0x7F * kOnes) >> 7) & kOnes;
}

// May write past its units, but not past `end`.
MCDROP_INLINE void unpack_word(uint32_t bits, int units, uint8_t* to, const uint8_t* end) {
  if (end - to < kWordUnits) {
    for (int unit = 0; unit < units; ++unit) to[unit] = bits >> unit & 1;
    return;
  }
  for (int unit = 0; unit < units; unit += 8) {
    const uint64_t bytes = spread_bits(bits >> unit);
    __builtin_memcpy(to + unit, &bytes, sizeof bytes);
  }
}

__attribute__((flatten)) void draw_masks(const MaskJob& whole, int threads) {
  constexpr int kWordsWorthAThread = 1024;
  in_parallel(whole.count(), kWordsWorthAThread, threads, [&](int64_t first, int64_t last) {
    const MaskJob job = whole;  // a copy, which no store of a byte can alias
    const int64_t words = job.words();
    const auto bytes_at = [&](int64_t item) {
      const int64_t unit = item / words * job.width + item % words * kWordUnits;
      return static_cast<uint8_t*>(job.masks) + (job.unpacked ? unit : item * sizeof(uint32_t));
    };
    uint8_t *to = bytes_at(first), *const end = bytes_at(last);
    Odometer<5> at({words, job.positions, job.rows, job.sites, job.samples}, first);
    int64_t word = first % words;
    for (int64_t item = first; item < last; item += kBatchWords) {
      const int count = int(least<int64_t>(kBatchWords, last - item));
      Words keep[kBatchWords / kLanes];
      draw_words(*job.seed, job.site.threshold, count, keep, [&] {
        const Wanted wanted{job.counter(at[4], at[3], at[2], at[1], at[0]), job.wanted(at[0])};
        at.advance();
        return wanted;
      });
      if (!job.unpacked) {
        __builtin_memcpy(bytes_at(item), keep, count * sizeof(uint32_t));
        continue;
      }
      for (int i = 0; i < count; ++i) {
        word = word + 1 == words ? 0 : word + 1;
        const int units = word == 0 ? job.last_units() : kWordUnits;
        unpack_word(keep[i / kLanes][i % kLanes], units, to, end);
        to += units;
      }
    }
  });
}

}  // namespace
}  // namespace mcdrop::cpu
