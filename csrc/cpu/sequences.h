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

// Its masks are for vectors of units, each at a *place*: a row and a position in the mask rule.
struct Dropout {
  Site site;
  uint64_t seed;
  uint32_t first_sample, row_offset;
  bool shared_masks;  // whether all rows take the masks of row 0

  MCDROP_INLINE float scale() const {
    return float(kDrawLevels) / float(kDrawLevels - site.threshold);
  }

  // One mask word of `width` units. `who` counts from the job's first sample and row.
  template <class Math, class Word = typename Math::Word>
  MCDROP_INLINE Word draw(Identity<Word> who, int width, int word) const {
    who.sample += first_sample;
    who.row = shared_masks ? Word{} : who.row + row_offset;
    return keep_bits<Math>(seed, site, who, width, word, Word{} + unit_bits(width, word));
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
  // [row][step], or null. With these, all samples share the input, and `dropout` acts on it.
  Strided<const uint32_t, 2> places;
  Dropout dropout;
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
  Strided<const uint32_t, 4> places;  // of the queries. The keys are the units.
  Dropout dropout;
};

struct Sequences {
  Outcome (*recur)(const Recurrence& job, const Options& options);
  Outcome (*attend)(const Attention& job, const Options& options);
};

// One build of sequences.cpp each.
extern const Sequences baseline_sequences, avx2_sequences, avx512_sequences, neon_sequences;

}  // namespace mcdrop::cpu
