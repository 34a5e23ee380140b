// Masks alone. Lanes are consecutive words, across rows, sites and samples, so none is idle
// however narrow a row is.
#pragma once

#include "../../philox.h"
#include "../math.h"
#include "odometer.h"
#include "threads.h"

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

void draw_masks(const MaskJob& whole, int threads) {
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
    for (int64_t item = first; item < last; item += kLanes, at.advance()) {
      const Words keep = job.draw<Math>(at[4], at[3], at[2], at[1], at[0]);
      const int count = int(least<int64_t>(kLanes, last - item));
      if (!job.unpacked) {
        store(static_cast<float*>(job.masks) + item, Floats(keep), count);
        continue;
      }
      for (int lane = 0; lane < count; ++lane) {
        const int units = at[0][lane] == words - 1 ? job.last_units() : kWordUnits;
        unpack_word(keep[lane], units, to, end);
        to += units;
      }
    }
  });
}

}  // namespace
}  // namespace mcdrop::cpu
