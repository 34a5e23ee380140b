// Reads and writes memory of any dtype as float32, and turns rows into lanes.
#pragma once

#include "../chain.h"
#include "vector.h"

namespace mcdrop::cpu {
namespace {

// The element in the low bits of each lane, as a float.
MCDROP_INLINE Floats widen(Words bits, float) { return Floats(bits); }
MCDROP_INLINE Floats widen(Words bits, Bfloat16) { return Floats(bits << 16); }
MCDROP_INLINE Floats widen(Words bits, Float16) {
  const Ints size = Ints(bits & 0x7FFFu);
  const Ints bias = size >= 0x7C00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23);
  const Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-24f;
  const Ints magnitude = size < 0x0400 ? Ints(subnormal) : (size << 13) + bias;
  return Floats(Words(magnitude) | (bits & 0x8000u) << 16);
}

// The reverse, rounded to the nearest and at a tie to even.
MCDROP_INLINE Words narrow(Floats values, float) { return Words(values); }
MCDROP_INLINE Words narrow(Floats values, Bfloat16) {
  const Words bits = Words(values);
  return values != values ? splat(0x7FC0u) : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
}
MCDROP_INLINE Words narrow(Floats values, Float16) {
  const Floats size = magnitude(values);
  const Words normal = (Words(size) - (112u << 23) + 0xFFFu + (Words(size) >> 13 & 1)) >> 13;
  // The last bit of a float32 near a half is worth that of a subnormal float16.
  const Words subnormal = Words(size + 0.5f) - Words(splat(0.5f));
  const Words beyond = size != size ? splat(0x7E00u) : splat(0x7C00u);
  const Words bits = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : beyond;
  return bits | (Words(values) >> 16 & 0x8000u);
}

template <class Element>
MCDROP_INLINE uint32_t element_bits(const char* from) {
  uint32_t bits = 0;
  __builtin_memcpy(&bits, from, sizeof(Element));
  return bits;
}

// The first `count` elements, then zeros.
template <class Element>
MCDROP_INLINE Floats load_elements(const char* from, int count) {
  using Bits = std::conditional_t<sizeof(Element) == 4, uint32_t, uint16_t>;
  typedef Bits Packed __attribute__((vector_size(kLanes * sizeof(Bits))));
  Words bits{};
  if (count >= kLanes) {
    Packed packed;
    __builtin_memcpy(&packed, from, sizeof packed);
    bits = __builtin_convertvector(packed, Words);
  } else {
    for (int i = 0; i < count; ++i) bits[i] = element_bits<Element>(from + i * sizeof(Element));
  }
  return widen(bits, Element{});
}

// The first `count` values.
template <class Element>
MCDROP_INLINE void store_elements(Element* to, Floats values, int count) {
  using Bits = std::conditional_t<sizeof(Element) == 4, uint32_t, uint16_t>;
  typedef Bits Packed __attribute__((vector_size(kLanes * sizeof(Bits))));
  const Packed packed = __builtin_convertvector(narrow(values, Element{}), Packed);
  if (count >= kLanes) {
    __builtin_memcpy(to, &packed, sizeof packed);
  } else {
    __builtin_memcpy(to, &packed, count * sizeof(Element));
  }
}

// Elements `first` to `first + count`, with zeros to the end of the last vector.
inline void read_elements(Dtype dtype, const void* from, int64_t first, int count, Floats* to) {
  with_element(dtype, [&](auto element) {
    const char* next = static_cast<const char*>(from) + first * sizeof element;
    for (; count > 0; count -= kLanes, next += kLanes * sizeof element) {
      *to++ = load_elements<decltype(element)>(next, count);
    }
  });
}

// One row for each lane.
struct Rows {
  const char* start[kLanes];
};

// Rows `stride` bytes apart. Lanes past `count` repeat the last row, so they read valid memory.
MCDROP_INLINE Rows strided_rows(const void* first, int64_t stride, int count) {
  Rows rows;
  for (int i = 0; i < kLanes; ++i) {
    rows.start[i] = static_cast<const char*>(first) + least(i, count - 1) * stride;
  }
  return rows;
}

// Shuffles that stay inside 128 bits, which are the cheap ones on x86.
template <int Half>
constexpr int zip_words(int lane) {
  return lane / 4 * 4 + Half * 2 + lane % 4 / 2 + lane % 2 * kLanes;
}
template <int Half>
constexpr int zip_pairs(int lane) {
  return lane / 4 * 4 + Half * 2 + lane % 2 + lane % 4 / 2 * kLanes;
}

// Transposes the four by four matrix in every 128 bits.
MCDROP_INLINE void transpose_quads(Words (&rows)[4]) {
  const Words a = shuffle<zip_words<0>>(rows[0], rows[1]),
              b = shuffle<zip_words<0>>(rows[2], rows[3]);
  const Words c = shuffle<zip_words<1>>(rows[0], rows[1]),
              d = shuffle<zip_words<1>>(rows[2], rows[3]);
  rows[0] = shuffle<zip_pairs<0>>(a, b);
  rows[1] = shuffle<zip_pairs<1>>(a, b);
  rows[2] = shuffle<zip_pairs<0>>(c, d);
  rows[3] = shuffle<zip_pairs<1>>(c, d);
}

// The same as `transpose` below, for kLanes rows of floats that are `pitch` vectors apart and a
// `count` that is a multiple of four. It needs no list of the rows.
MCDROP_INLINE void transpose_whole(const Floats* from, int64_t pitch, int count, Floats* to) {
  const char* rows[kLanes];
  MCDROP_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = reinterpret_cast<const char*>(from + i * pitch);
  for (int k = 0; k < count; k += 4) {
    Words quads[4];
    MCDROP_UNROLL
    for (int i = 0; i < 4; ++i) quads[i] = load_quads(rows + i, k * sizeof(float));
    transpose_quads(quads);
    MCDROP_UNROLL
    for (int i = 0; i < 4; ++i) to[k + i] = Floats(quads[i]);
  }
}

// to[k * stride] gets element k of every row, for k below `count`.
template <class Element = float>
MCDROP_INLINE void transpose(const Rows rows, int count, Floats* to, int stride) {
  constexpr int kPerWord = 4 / sizeof(Element);
  int k = 0;
  for (; k + 4 * kPerWord <= count; k += 4 * kPerWord) {
    Words in[4];
    MCDROP_UNROLL
    for (int i = 0; i < 4; ++i) in[i] = load_quads(rows.start + i, k * sizeof(Element));
    transpose_quads(in);
    MCDROP_UNROLL
    for (int i = 0; i < 4 * kPerWord; ++i, to += stride) {
      *to = widen(in[i / kPerWord] >> (16 * (i % kPerWord)), Element{});
    }
  }
  for (; k < count; ++k, to += stride) {
    Words bits{};
    MCDROP_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      bits[i] = element_bits<Element>(rows.start[i] + k * sizeof(Element));
    }
    *to = widen(bits, Element{});
  }
}

inline void transpose(Dtype dtype, const Rows& rows, int count, Floats* to, int stride) {
  with_element(dtype, [&](auto element) { transpose<decltype(element)>(rows, count, to, stride); });
}

}  // namespace
}  // namespace mcdrop::cpu
