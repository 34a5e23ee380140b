// The threads that share a tile, and the `Math` of the shared headers.
#pragma once

#include <math.h>
#include <string.h>

#include <primitives.cuh>

#include "layout.h"

namespace mcdrop::cuda {

MCDROP_DEVICE int lane_index() { return unsigned(thread_index()) % kWarpLanes; }
MCDROP_DEVICE int warp_index() { return unsigned(thread_index()) / kWarpLanes; }

struct BlockTeam {
  static MCDROP_DEVICE int warp() { return warp_index(); }
  static MCDROP_DEVICE int warps() { return kWarps; }
  static MCDROP_DEVICE void sync() { sync_block(); }
};

// Consecutive warps are in different blocks, so that a little work reaches every multiprocessor.
struct GridTeam {
  static MCDROP_DEVICE int warp() { return warp_index() * block_count() + block_index(); }
  static MCDROP_DEVICE int warps() { return kWarps * block_count(); }
  static MCDROP_DEVICE void sync() { sync_grid(); }
};

// Calls body(item) with consecutive items in a warp's lanes. Whole warps make each call, so that it
// may shuffle: the last can hold items past the count.
template <class Team, class Body>
MCDROP_DEVICE void each_lane(int count, Body body) {
  for (int first = Team::warp() * kWarpLanes; first < count; first += Team::warps() * kWarpLanes) {
    body(first + lane_index());
  }
}

struct Math {
  using Real = float;
  using Word = uint32_t;

  static MCDROP_DEVICE bool any(uint32_t word) { return word != 0; }
  static MCDROP_DEVICE uint32_t reordered(uint32_t word) { return word; }
  static MCDROP_DEVICE void multiply(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) {
    const uint64_t product = uint64_t(a) * b;
    high = uint32_t(product >> 32);
    low = uint32_t(product);
  }
  static MCDROP_DEVICE float sqrt(float x) { return sqrtf(x); }
  static MCDROP_DEVICE float inverse_sqrt(float x) { return inverse_root(x); }
  // The largest that is at most |x|: zero for a subnormal, and infinity for NaN.
  static MCDROP_DEVICE float power_of_two(float x) { return float_of(bits_of(x) & 0x7F800000u); }
  static MCDROP_DEVICE float invert_power_of_two(float x) {
    return float_of(0x7F000000u - bits_of(x));
  }
  static MCDROP_DEVICE float exp(float x) { return expf(x); }
  static MCDROP_DEVICE float expm1(float x) { return expm1f(x); }
  static MCDROP_DEVICE float tanh(float x) { return tanhf(x); }
  static MCDROP_DEVICE float erfc(float x) { return erfcf(x); }
  static MCDROP_DEVICE float log(float x) { return logf(x); }
  static MCDROP_DEVICE float log1p(float x) { return logf(1.0f + x); }
};

}  // namespace mcdrop::cuda
