// The register tiles of the recurrence and attention kernels: strided scalars times packed vectors.
#pragma once

#include "../workspace.h"

namespace mcdrop::cpu {
namespace {

// The vectors of sums in a tile. The other registers hold one term's factors.
#if defined(__SSE2__) && MCDROP_VECTOR_BYTES < 64
constexpr int kTileSums = 12;
#else
constexpr int kTileSums = 24;
#endif
// A longer sum is taken in parts. They round less, and keep their share of the panel in L1.
constexpr int kPartTerms = 128;

constexpr int tile_rows(int vectors) { return least(kTileSums / vectors, 8); }

// Element (row, term) is at `start[row * row_stride + term * term_stride]`.
struct Scalars {
  const float* start;
  int64_t row_stride, term_stride;
};

template <int Vectors, int Rows>
MCDROP_INLINE void multiply_tile(Scalars left, const Floats* panel, int terms, bool adds,
                                 Floats* to) {
  Floats sums[Rows * Vectors] = {};
  const Floats* end = panel + terms * Vectors;
  do {
    MCDROP_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      // The shorter side of the tile stays in registers while the longer one goes by.
      const int row = Rows < Vectors ? i % Rows : i / Vectors;
      const int vector = Rows < Vectors ? i / Rows : i % Vectors;
      Floats& sum = sums[row * Vectors + vector];
      sum = multiply_add(splat(left.start[row * left.row_stride]), panel[vector], sum);
    }
    left.start += left.term_stride;
  } while ((panel += Vectors) < end);
  MCDROP_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) to[i] = adds ? to[i] + sums[i] : sums[i];
}

// `to` is [row][vector], and `panel` [term][vector]. A row's bits do not depend on the other rows.
template <int Vectors>
__attribute__((noinline)) void multiply_panel(Scalars left, int rows, const Floats* panel,
                                              int terms, Floats* to) {
  constexpr int kRows = tile_rows(Vectors);
  for (int term = 0; term < terms; term += kPartTerms) {
    for (int row = 0; row < rows;) {
      // The last two tiles share their rows evenly, since a thin one waits for its own sums.
      const int rest = rows - row, count = rest <= kRows ? rest : least(kRows, (rest + 1) / 2);
      Scalars corner = left;
      corner.start += row * left.row_stride + term * left.term_stride;
      with_constant<kRows>(count, [&](auto height) __attribute__((always_inline)) {
        multiply_tile<Vectors, height>(corner, panel + int64_t(term) * Vectors,
                                       least(kPartTerms, terms - term), term > 0,
                                       to + int64_t(row) * Vectors);
      });
      row += count;
    }
  }
}

}  // namespace
}  // namespace mcdrop::cpu
