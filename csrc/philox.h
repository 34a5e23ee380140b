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

constexpr int kPhiloxRounds = 10;

template <class Word>
struct RoundKey {
  Word low, high;
};

MCDROP_INLINE RoundKey<uint32_t> round_key(uint64_t seed, int round) {
  return {uint32_t(seed) + round * 0x9E3779B9u, uint32_t(seed >> 32) + round * 0xBB67AE85u};
}

// Math::multiply may give its lanes in another order, which Math::reordered both makes and undoes.
// Each round's products cross from one pair of words to the other, so one pair stays in that order.
template <class Math, class Word>
MCDROP_DEVICE void reorder_second_pair(Word (&words)[4]) {
  words[2] = Math::reordered(words[2]);
  words[3] = Math::reordered(words[3]);
}

template <class Math, int Count, class Word, class Key>
MCDROP_DEVICE void philox_round(Word (&counters)[Count][4], const RoundKey<Key>& key) {
  MCDROP_UNROLL
  for (Word(&words)[4] : counters) {
    Word high0, low0, high2, low2;
    Math::multiply(words[0], 0xD2511F53u, high0, low0);
    Math::multiply(words[2], 0xCD9E8D57u, high2, low2);
    words[0] = high2 ^ (words[1] ^ key.low);
    words[1] = low2;
    words[2] = high0 ^ (words[3] ^ key.high);
    words[3] = low0;
  }
}

// Philox4x32-10 of Salmon, Moraes, Dror and Shaw (2011). Replaces each counter by its output.
// `Seed` is a uint64, or whatever else has a round_key.
template <class Math, int Count, class Seed, class Word = typename Math::Word>
MCDROP_DEVICE void philox(Word (&counters)[Count][4], const Seed& seed) {
  MCDROP_UNROLL
  for (Word(&words)[4] : counters) reorder_second_pair<Math>(words);
  // The quarters of a word have work in common for three rounds, which unrolling shows the
  // compiler. After those, a loop keeps it from spilling several counters' registers.
  constexpr int kUnrolled = Count > 1 ? 3 : kPhiloxRounds;
  MCDROP_UNROLL
  for (int round = 0; round < kUnrolled; ++round)
    philox_round<Math>(counters, round_key(seed, round));
  MCDROP_UNROLL_BY(1)
  for (int round = kUnrolled; round < kPhiloxRounds; ++round)
    philox_round<Math>(counters, round_key(seed, round));
  MCDROP_UNROLL
  for (Word(&words)[4] : counters) reorder_second_pair<Math>(words);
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

  // That many quarters from `first`, side by side.
  template <class Math, int Quarters = 1, class Seed>
  MCDROP_DEVICE void add(const Seed& seed, uint32_t threshold, const Counter<Word>& at, int first) {
    Word planes[Quarters][4];
    MCDROP_UNROLL
    for (int i = 0; i < Quarters; ++i) {
      planes[i][0] = at.index, planes[i][1] = at.sample, planes[i][2] = at.row;
      planes[i][3] = 4 * at.site + uint32_t(first + i);
    }
    philox<Math>(planes, seed);
    MCDROP_UNROLL
    for (int i = 0; i < Quarters; ++i) compare(threshold, first + i, planes[i]);
  }

  // `planes` is Philox's output for that quarter.
  MCDROP_DEVICE void compare(uint32_t threshold, int quarter, const Word (&planes)[4]) {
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
template <class Math, class Word = typename Math::Word, class Seed>
MCDROP_DEVICE Word keep_bits_at(const Seed& seed, uint32_t threshold, const Counter<Word>& at,
                                Word wanted, int quarter = 0) {
  Comparison<Word> so_far{Word{}, wanted};
  const int last = quarters_of(threshold);
  // A vector's lanes are seldom all decided before the third quarter. Quarters that are drawn side
  // by side share their first rounds, and hide each other's latency.
  if constexpr (sizeof(Word) > sizeof(uint32_t)) {
    if (quarter == 0 && last > 1) {
      last == 2 ? so_far.template add<Math, 2>(seed, threshold, at, 0)
                : so_far.template add<Math, 3>(seed, threshold, at, 0);
      quarter = least(last, 3);
    }
  }
  for (; quarter < last && Math::any(so_far.tied); ++quarter) {
    so_far.template add<Math>(seed, threshold, at, quarter);
  }
  return so_far.kept();
}

// The mask of units 32 * word and up, in a layer of `width` units.
template <class Math, class Word = typename Math::Word, class Seed>
MCDROP_DEVICE Word keep_bits(const Seed& seed, Site site, const Identity<Word>& who, int width,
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

// The index that `row` has in the whole batch, where a job takes only the rows at `indices`.
// Null means that it takes them all.
template <class Word>
MCDROP_INLINE Word row_in_batch(const uint32_t* indices, Word row) {
  if (!indices) return row;
  if constexpr (sizeof(Word) == sizeof(uint32_t)) {
    return indices[row];
  } else {
    for (int lane = 0; lane < int(sizeof(Word) / sizeof(uint32_t)); ++lane) {
      row[lane] = indices[row[lane]];
    }
    return row;
  }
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
  const uint32_t* row_indices;  // see row_in_batch

  MCDROP_INLINE int64_t words() const { return ceil_div<int64_t>(width, kWordUnits); }
  MCDROP_INLINE int64_t count() const { return samples * sites * rows * positions * words(); }
  MCDROP_INLINE int last_units() const { return int(width - (words() - 1) * kWordUnits); }

  // The five indices are those of `masks`.
  template <class Word>
  MCDROP_INLINE Counter<Word> counter(Word sample, Word own_site, Word row, Word position,
                                      Word word) const {
    return {position * uint32_t(words()) + word, sample + first_sample,
            row_in_batch(row_indices, row) + first_row, own_site * site_stride + site.index};
  }

  // The bits of a word that stand for units.
  template <class Word>
  MCDROP_INLINE Word wanted(Word word) const {
    return word == uint32_t(words() - 1) ? Word{} + unit_bits(last_units(), 0) : ~Word{};
  }
};

}  // namespace mcdrop
