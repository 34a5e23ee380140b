// The product of a panel with one input under many masks. The 16 sums of each four terms are
// tabulated, so that an instance adds once for four of them.
#pragma once

#include "../../philox.h"
#include "../vector.h"

namespace mcdrop::cpu {
namespace {

// The tables of this many terms take 16 KiB at most, and stay in L1.
constexpr int kTableTerms = kLanes > 8 ? 16 : 32;

// `table` is [subset][vector]. A dropped term is multiplied by zero, so NaN stays, as in torch.
template <int Vectors>
MCDROP_INLINE void tabulate(const float* x, float scale, const Floats* panel, int terms,
                            Floats* table) {
  Floats factors[4][2];
  MCDROP_UNROLL
  for (int term = 0; term < 4; ++term) {
    const Floats value = splat(term < terms ? x[term] : 0.0f);
    factors[term][0] = value * 0.0f, factors[term][1] = value * scale;
  }
  for (int vector = 0; vector < Vectors; ++vector) {
    const auto weight = [&](int term) {
      return term < terms ? panel[term * Vectors + vector] : Floats{};
    };
    Floats pairs[2][4];
    MCDROP_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int term = i / 4 * 2;
      pairs[i / 4][i % 4] = multiply_add(factors[term + 1][i / 2 % 2], weight(term + 1),
                                         factors[term][i % 2] * weight(term));
    }
    MCDROP_UNROLL
    for (int subset = 0; subset < 16; ++subset) {
      table[subset * Vectors + vector] = pairs[0][subset % 4] + pairs[1][subset / 4];
    }
  }
}

// `words` is [word of 32 terms][instance], with `word_stride` between words. `to` is
// [instance][vector].
template <int Vectors>
__attribute__((noinline)) void multiply_subsets(const float* x, float scale, const uint32_t* words,
                                                int word_stride, int instances, const Floats* panel,
                                                int terms, Floats* to) {
  Floats tables[kTableTerms / 4][16 * Vectors];
  for (int first = 0; first < terms; first += kTableTerms) {
    const int count = ceil_div(least(kTableTerms, terms - first), 4);
    for (int i = 0; i < count; ++i) {
      const int term = first + 4 * i;
      const Floats* weights = panel + int64_t(term) * Vectors;
      if (terms - term >= 4) {
        tabulate<Vectors>(x + term, scale, weights, 4, tables[i]);
      } else {
        tabulate<Vectors>(x + term, scale, weights, terms - term, tables[i]);
      }
    }
    const uint32_t* own_words = words + int64_t(first / kWordUnits) * word_stride;
    for (int instance = 0; instance < instances; ++instance) {
      const uint32_t bits = own_words[instance] >> first % kWordUnits;
      Floats sums[Vectors] = {};
      MCDROP_UNROLL
      for (int i = 0; i < kTableTerms / 4; ++i) {
        if (i == count) break;
        const Floats* entry = tables[i] + (bits >> 4 * i & 15) * Vectors;
        MCDROP_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) sums[vector] += entry[vector];
      }
      Floats* total = to + instance * Vectors;
      MCDROP_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        total[vector] = first ? total[vector] + sums[vector] : sums[vector];
      }
    }
  }
}

}  // namespace
}  // namespace mcdrop::cpu
