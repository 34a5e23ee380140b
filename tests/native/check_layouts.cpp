// Compares the emulator's lane layouts with the traits in NVIDIA's CuTe, and prints the number of
// cells compared and the number that differ.
#include <cstdio>

#include <cute/tensor.hpp>

#include "layouts.h"

using namespace emulator;

static int compared = 0, different = 0;

static void expect(int ours, int theirs) {
  ++compared;
  different += ours != theirs;
}

// CuTe maps (lane, element) to an index into a column-major matrix.
template <class Instruction>
static void check_mma(int per_word) {
  using Traits = cute::MMA_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < 4 * per_word; ++element) {
      const auto index = [&](Cell cell, int rows) {
        return cell.row + rows * (cell.column * per_word + element % per_word);
      };
      expect(index(a_cell(lane, element / per_word), 16),
             typename Traits::ALayout{}(lane, element));
      if (element >= 2 * per_word) continue;
      expect(index(b_cell(lane, element / per_word), 8), typename Traits::BLayout{}(lane, element));
    }
    for (int reg = 0; reg < 4; ++reg) {
      const Cell cell = sum_cell(lane, reg);
      expect(cell.row + 16 * cell.column, typename Traits::CLayout{}(lane, reg));
    }
  }
}

// CuTe maps (lane, bit) to a bit of the data, on the side of the rows and of the registers.
template <class Instruction>
static void check_load(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int half = 0; half < 8; ++half) {
      const Cell cell = loaded_cell(lane, half / 2, half % 2, transposed);
      expect(typename Traits::SrcLayout{}(cell.row, 16 * cell.column),
             typename Traits::DstLayout{}(lane, 16 * half));
    }
  }
}

int main() {
  check_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1);
  check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2);
  check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(2);
  check_load<cute::SM75_U32x4_LDSM_N>(false);
  check_load<cute::SM75_U16x8_LDSM_T>(true);
  printf("%d %d\n", compared, different);
}
