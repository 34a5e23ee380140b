// Philox's keys as vectors, for a loop that draws many masks and has no registers for them.
#pragma once

#include "../philox.h"
#include "vector.h"

namespace mcdrop::cpu {
namespace {

struct RoundKeys {
  RoundKey<Words> keys[kPhiloxRounds];

  MCDROP_INLINE explicit RoundKeys(uint64_t seed) {
    for (int round = 0; round < kPhiloxRounds; ++round) {
      const RoundKey<uint32_t> key = mcdrop::round_key(seed, round);
      keys[round] = {splat(key.low), splat(key.high)};
    }
  }
};

// So these can stand for the seed in philox.h.
MCDROP_INLINE const RoundKey<Words>& round_key(const RoundKeys& seed, int round) {
  return seed.keys[round];
}

}  // namespace
}  // namespace mcdrop::cpu
