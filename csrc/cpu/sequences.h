// The jobs and entry points of the recurrence and attention kernels. All numbers are float32.
#pragma once

#include <cstdint>

#include "../philox.h"
#include "kernel.h"

namespace mcdrop::cpu {

// A tensor whose last axis is contiguous, with the strides of the others in elements. A stride of
// zero shares the data, as between samples.
template <class Element, int Axes>
struct Strided {
  Element* data;
  int64_t strides[Axes];

  // Axes that are left out are at index zero.
  template <class... Index>
  MCDROP_INLINE Element* at(Index... index) const {
    int64_t offset = 0;
    int axis = 0;
    ((offset += index * strides[axis++]), ...);
    return data + offset;
  }
};

enum class Cell : uint8_t { lstm, gru, rnn_tanh, rnn_relu };

// One direction of one recurrent layer. Weights, biases and gates are in torch's order.
struct Recurrence {
  Cell cell;
  bool reverse;
  int64_t samples, rows, steps;
  int inputs, width;
  // [sample][row][step]. Without `weight_ih`, these are the input products themselves.
  Strided<const float, 3> input;
  const float *weight_ih, *weight_hh, *bias_ih, *bias_hh;  // all but `weight_hh` may be null
  // [sample][row]: the hidden state, and an LSTM's cell state. Null is zeros.
  Strided<const float, 2> initial[2];
  Strided<float, 2> final[2];
  Strided<float, 3> output;  // [sample][row][step], or null
};

// softmax(scale * query . key + bias), with dropout, times the values. The first three axes of each
// tensor are [sample][row][head], and the fourth is the queries' or the keys'.
struct Attention {
  int64_t samples, rows, heads;
  int queries, keys, key_width, value_width;
  float scale;
  // Without a query and a key, `bias` is the result of the softmax. With them it may be null.
  Strided<const float, 4> query, key, bias, value;
  Strided<float, 4> output;
  // In the mask rule, the keys are the units. `places` has each query's row and position.
  Strided<const uint32_t, 4> places;
  Site site;
  uint64_t seed;
  uint32_t first_sample, row_offset;
  bool shared_masks;  // whether all rows take the masks of row 0
};

struct Sequences {
  Outcome (*recur)(const Recurrence& job, int threads);
  Outcome (*attend)(const Attention& job, int threads);
};

// One build of sequences.cpp each.
extern const Sequences baseline_sequences, avx2_sequences, avx512_sequences, neon_sequences;

}  // namespace mcdrop::cpu
