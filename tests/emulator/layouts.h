// Which lane holds which part of a matrix. native/check_layouts.cpp compares these with CuTe's.
#pragma once

namespace emulator {

struct Cell {
  int row, column;
};

// For the operands of mma, a column counts 32-bit words along the summed axis.
constexpr Cell a_cell(int lane, int reg) {
  return {lane / 4 + reg % 2 * 8, lane % 4 + reg / 2 * 4};
}
constexpr Cell b_cell(int lane, int reg) { return {lane / 4, lane % 4 + reg * 4}; }
constexpr Cell sum_cell(int lane, int reg) {
  return {lane / 4 + reg / 2 * 8, lane % 4 * 2 + reg % 2};
}

// For ldmatrix, the row is the lane that named it, and a column counts 16-bit halves.
constexpr Cell loaded_cell(int lane, int reg, int half, bool transposed) {
  const int row = lane / 4, column = lane % 4 * 2 + half;
  return transposed ? Cell{reg * 8 + column, row} : Cell{reg * 8 + row, column};
}

}  // namespace emulator
