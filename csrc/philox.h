// The mask rule, for both devices. `Math::Word` is a uint32 on CUDA and a vector on the CPU.
//
// A unit is kept when its 16-bit draw is at least the site's threshold. Draws are bit-sliced: a
// Philox output word holds one bit of the draws of 32 units, most significant bit first. So the
// comparison handles 32 units at once, and stops as soon as all of them are decided.
//
//   key      the seed
//   counter  (position * words + unit / 32, sample, row, 4 * site + quarter)
//
// `quarter` selects four of the sixteen bits. mcdrop/core/masks.py is the same rule in PyTorch.
#pragma once

#include <cstdint>

#include "portable.h"

namespace mcdrop {

constexpr int kWordUnits = 32;
constexpr uint32_t kDrawLevels = 1u << 16;

// Philox4x32-10 of Salmon, Moraes, Dror and Shaw (2011). Replaces the counter by its output.
template <class Math, class Word = typename Math::Word>
MCDROP_DEVICE void philox(Word (&counter)[4], uint64_t key) {
  using Wide = typename Math::WideWord;  // the form in which words multiply fastest
  Wide words[4] = {Wide(counter[0]), Wide(counter[1]), Wide(counter[2]), Wide(counter[3])};
  uint32_t key_low = uint32_t(key), key_high = uint32_t(key >> 32);
  MCDROP_UNROLL
  for (int round = 0; round < 10; ++round) {
    Wide high0, low0, high2, low2;
    Math::multiply(words[0], 0xD2511F53u, high0, low0);
    Math::multiply(words[2], 0xCD9E8D57u, high2, low2);
    words[0] = high2 ^ (words[1] ^ key_low);
    words[1] = low2;
    words[2] = high0 ^ (words[3] ^ key_high);
    words[3] = low0;
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  MCDROP_UNROLL
  for (int i = 0; i < 4; ++i) counter[i] = Word(words[i]);
}

struct Site {
  uint32_t index;
  uint32_t threshold;  // p * 2^16, from 1 to 2^16 - 1

  MCDROP_INLINE float rate() const { return float(threshold) / kDrawLevels; }
};

// Which instance a mask belongs to: the parts of the counter that do not come from the layer.
template <class Word>
struct Identity {
  Word sample, row, position;
};

// A mask word's counter, less its quarter.
template <class Word>
struct Counter {
  Word index, sample, row, site;
};

// How many quarters can matter. Once the threshold's other bits are all zero, a tie is a keep.
MCDROP_INLINE int quarters_of(uint32_t threshold) {
  return threshold & 0xF ? 4 : threshold & 0xFF ? 3 : threshold & 0xFFF ? 2 : 1;
}

// Of the leading bits of a word's draws with those of the threshold.
template <class Word>
struct Comparison {
  Word above, tied;

  template <class Math>
  MCDROP_DEVICE void add(uint64_t seed, uint32_t threshold, const Counter<Word>& at, int quarter) {
    Word planes[4] = {at.index, at.sample, at.row, 4 * at.site + uint32_t(quarter)};
    philox<Math>(planes, seed);
    uint32_t rest = threshold << (16 + 4 * quarter);
    MCDROP_UNROLL
    for (int plane = 0; plane < 4; ++plane, rest <<= 1) {
      if (rest >> 31) {
        tied &= planes[plane];
      } else {
        above |= tied & planes[plane];
        tied &= ~planes[plane];
      }
    }
  }

  MCDROP_DEVICE Word kept() const { return above | tied; }
};

// Only the bits of `wanted` are drawn, and the others come back clear. They must be ones that the
// quarters before `quarter` have left tied.
template <class Math, class Word = typename Math::Word>
MCDROP_DEVICE Word keep_bits_at(uint64_t seed, uint32_t threshold, const Counter<Word>& at,
                                Word wanted, int quarter = 0) {
  Comparison<Word> so_far{Word{}, wanted};
  for (const int last = quarters_of(threshold); quarter < last && Math::any(so_far.tied);
       ++quarter) {
    so_far.template add<Math>(seed, threshold, at, quarter);
  }
  return so_far.kept();
}

// The mask of units 32 * word and up, in a layer of `width` units.
template <class Math, class Word = typename Math::Word>
MCDROP_DEVICE Word keep_bits(uint64_t seed, Site site, const Identity<Word>& who, int width,
                             int word, Word wanted) {
  const Word index = who.position * uint32_t(ceil_div(width, kWordUnits)) + uint32_t(word);
  return keep_bits_at<Math>(seed, site.threshold, {index, who.sample, who.row, Word{} + site.index},
                            wanted);
}

// The bits of a word that stand for units of the layer.
MCDROP_INLINE uint32_t unit_bits(int width, int word) {
  const int units = width - word * kWordUnits;
  return units >= kWordUnits ? ~0u : (1u << units) - 1;
}

// A request for masks alone, as [sample][site][row][position][word or unit].
struct MaskJob {
  Site site;             // the first
  uint32_t site_stride;  // wraps around, for sites that count down
  uint32_t first_sample, first_row;
  int64_t samples, sites, rows, positions, width;
  bool unpacked;  // whether `masks` has a byte for each unit, and not a word for 32
  const uint64_t* seed;
  void* masks;

  MCDROP_INLINE int64_t words() const { return ceil_div<int64_t>(width, kWordUnits); }
  MCDROP_INLINE int64_t count() const { return samples * sites * rows * positions * words(); }
  MCDROP_INLINE int last_units() const { return int(width - (words() - 1) * kWordUnits); }

  // The five indices are those of `masks`.
  template <class Word>
  MCDROP_INLINE Counter<Word> counter(Word sample, Word own_site, Word row, Word position,
                                      Word word) const {
    return {position * uint32_t(words()) + word, sample + first_sample, row + first_row,
            own_site * site_stride + site.index};
  }

  // The bits of a word that stand for units.
  template <class Word>
  MCDROP_INLINE Word wanted(Word word) const {
    return word == uint32_t(words() - 1) ? Word{} + unit_bits(last_units(), 0) : ~Word{};
  }
};

}  // namespace mcdrop
