// Adds a chunk of samples to an output's results, in one pass over both.
//
// Each block takes the chunk in rounds of as many samples as fit a cache. A round is summed in
// float64, in which no square of a float32 overflows, and merged by Chan's rule. Between rounds the
// running sums wait in the results, so there is no other memory that grows with the output.
#pragma once

#include "../../moments.h"
#include "probabilities.h"
#include "threads.h"

namespace mcdrop::cpu {
namespace {

// The samples of a block that are in its planes.
struct Round {
  int64_t before;
  int samples;
  bool is_last;  // of the whole job
};

struct WideMoments {
  Wide mean, squares;
};

// Of values[0], values[stride] and so on. Counting from the first makes equal ones exact.
MCDROP_INLINE WideMoments moments_of(const Floats* values, int64_t stride, int count) {
  const Floats first = values[0];
  if (count == 1) return {widened(first), {}};
  const Wide centre = widened(first - first == Floats{} ? first : Floats{});
  Wide sum{}, squares{};
  Ints varies{};
  for (int i = 0; i < count; ++i, values += stride) {
    const Wide wide = widened(*values);
    varies |= *values != first;
    MCDROP_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Doubles deviation = wide[half] - centre[half];
      sum[half] += deviation;
      squares[half] += deviation * deviation;
    }
  }
  // An infinity makes the squares NaN, but one that all samples share has no spread.
  const Wide has_spread = widened(varies ? splat(1.0f) : Floats{});
  WideMoments moments;
  MCDROP_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Doubles offset = sum[half] * (1.0 / count), zero{};
    moments.mean[half] = centre[half] + offset;
    moments.squares[half] = has_spread[half] == zero ? zero : squares[half] - sum[half] * offset;
  }
  return moments;
}

// One thread's work on a chunk.
class Summariser {
 public:
  // With a null base, the arena only measures what this needs.
  Summariser(const Chunk& chunk, const Blocks& blocks, Arena& arena)
      : chunk_(chunk), blocks_(blocks) {
    constexpr int64_t kRoundBytes = 128 << 10, kMostSamples = 64;
    const int vectors = ceil_div(blocks.longest, kLanes);
    // Padded, or the samples of a vector could all compete for one set of the cache.
    plane_ = int64_t(blocks.lines) * vectors + 64 / sizeof(Floats);
    const int64_t fitting = kRoundBytes / (plane_ * sizeof(Floats));
    round_ = even_part(chunk.sizes.samples, least(greatest<int64_t>(fitting, 2), kMostSamples));
    planes_ = arena.take<Floats>(plane_ * greatest(round_, 2));
    entropies_ = arena.take<Wide>(entropy_vectors(chunk, blocks, vectors));
  }

  void add(const Block block) const {
    const int entropies = entropy_vectors(chunk_, blocks_, block.vectors());
    for (int i = 0; i < entropies; ++i) entropies_[i] = {};
    const int64_t samples = chunk_.sizes.samples;
    const bool is_last = chunk_.first_sample + samples == chunk_.samples;
    for (int64_t first = 0; first < samples; first += round_) {
      const Round round{chunk_.first_sample + first, int(least<int64_t>(round_, samples - first)),
                        is_last && first + round_ >= samples};
      fill_planes(block, first, round.samples);
      chunk_.results.draws ? write_draws(block, round) : merge(block, round);
    }
    if (chunk_.results.draws) return;
    carry_entropies(block, is_last);
    if (is_last) finish(block);
  }

 private:
  // Calls body(line, vector, lanes, index in a plane). `lanes` is a constant where it can be.
  template <class Body>
  MCDROP_INLINE void each_vector(const Block& block, Body body) const {
    const int vectors = block.vectors(), whole = block.length / kLanes, lines = blocks_.lines;
    for (int line = 0; line < lines; ++line) {
      for (int i = 0; i < whole; ++i) body(line, i, kLanes, line * vectors + i);
      if (whole < vectors) body(line, whole, block.lanes(whole), line * vectors + whole);
    }
  }

  void fill_planes(const Block& block, int64_t first, int samples) const {
    with_element(chunk_.dtype, [&](auto element) {
      const auto* values = static_cast<const decltype(element)*>(chunk_.values);
      for (int i = 0; i < samples; ++i) {
        blocks_.read(values + (first + i) * chunk_.strides.samples, block, planes_ + i * plane_);
      }
    });
    if (chunk_.output == Output::identity) return;
    [[maybe_unused]] const FlushSubnormals flush;
    for (int i = 0; i < samples; ++i) {
      to_probabilities(chunk_, blocks_, block, planes_ + i * plane_, entropies_);
    }
  }

  void write_draws(const Block& block, Round round) const {
    const ChunkAxes& sizes = chunk_.sizes;
    for (int i = 0; i < round.samples; ++i) {
      float* to =
          chunk_.results.draws + (round.before + i) * sizes.outer * sizes.classes * sizes.inner;
      each_vector(block, [&](int line, int vector, int lanes, int at) {
        blocks_.write(to, block, line, vector, lanes, planes_[i * plane_ + at]);
      });
    }
  }

  // After the last round, the first two planes hold the means and the standard deviations.
  __attribute__((flatten)) void merge(const Block block, const Round round) const {
    // Copies, since any store could alias the originals.
    const Results results = chunk_.results;
    const Blocks blocks = blocks_;
    Floats* const planes = planes_;
    const int64_t plane = plane_;
    const double before = double(round.before), count = round.samples;
    each_vector(block, [&](int line, int vector, int lanes, int at) {
      const int64_t place = blocks.carried_at(block, line, vector, lanes);
      const CarriedLanes mean{results.mean + place, results.optimistic + place, lanes};
      const CarriedLanes squares{results.std + place, results.pessimistic + place, lanes};
      WideMoments all = moments_of(planes + at, plane, round.samples);
      if (before > 0) {
        const WideMoments earlier{mean.read(), squares.read()};
        MCDROP_UNROLL
        for (int half = 0; half < 2; ++half) {
          Moments<Doubles> both{earlier.mean[half], earlier.squares[half]};
          both.merge(before, {all.mean[half], all.squares[half]}, count);
          all.mean[half] = both.mean;
          all.squares[half] = both.squares;
        }
      }
      if (round.is_last) {
        const double share = 1 / (before + count);
        planes[at] = narrowed(all.mean);
        planes[plane + at] =
            narrowed({{root(all.squares[0] * share), root(all.squares[1] * share)}});
      } else {
        mean.write(all.mean);
        squares.write(all.squares);
      }
    });
  }

  // Adds the earlier chunks' entropies to this one's.
  void carry_entropies(const Block& block, bool is_last) const {
    const auto carry = [&](Wide& sum, int64_t place, int lanes) {
      const CarriedLanes carried{chunk_.results.entropy + place, chunk_.results.information + place,
                                 lanes};
      if (chunk_.first_sample > 0) sum += carried.read();
      if (!is_last) carried.write(sum);
    };
    if (chunk_.output == Output::sigmoid) {
      each_vector(block, [&](int line, int vector, int lanes, int at) {
        carry(entropies_[at], blocks_.carried_at(block, line, vector, lanes), lanes);
      });
    } else if (chunk_.output == Output::softmax) {
      for (int i = 0; i < entropy_vectors(chunk_, blocks_, block.vectors()); ++i) {
        carry(entropies_[i], block.point + i * kLanes, point_lanes(block, i));
      }
    }
  }

  MCDROP_INLINE int point_lanes(const Block& block, int vector) const {
    return blocks_.classes_are_lanes ? 1 : block.lanes(vector);
  }

  MCDROP_INLINE Floats mean_entropy(int at) const {
    const double share = 1 / double(chunk_.samples);
    return narrowed({{entropies_[at][0] * share, entropies_[at][1] * share}});
  }

  void finish(const Block& block) const {
    const Floats *means = planes_, *stds = planes_ + plane_;
    each_vector(block, [&](int line, int vector, int lanes, int at) {
      const Floats entropy = chunk_.output == Output::sigmoid ? mean_entropy(at) : Floats{};
      write_results<Math>(chunk_, Summary<Floats>{means[at], stds[at], entropy},
                          [&](float* field, Floats values) {
                            blocks_.write(field, block, line, vector, lanes, values);
                          });
    });
    if (chunk_.output != Output::softmax) return;
    const int stride = entropy_vectors(chunk_, blocks_, block.vectors());
    for (int i = 0; i < stride; ++i) {
      Wide terms{};
      Floats spread{};
      for (int at = i; at < blocks_.lines * block.vectors(); at += stride) {
        terms += widened(entropy_term<Math>(means[at]));
        spread += stds[at];
      }
      Floats entropy = narrowed(terms);
      if (blocks_.classes_are_lanes) {
        entropy = splat(float(lane_sum(terms)));
        spread = splat(lane_sum(spread));
      }
      const int64_t place = block.point + i * kLanes;
      store(chunk_.results.entropy + place, entropy, point_lanes(block, i));
      store(chunk_.results.information + place,
            mutual_information(entropy, mean_entropy(i), spread), point_lanes(block, i));
    }
  }

  const Chunk& chunk_;
  const Blocks& blocks_;
  int64_t plane_;  // vectors from one plane to the next
  int round_;      // the most samples in one
  Floats* planes_;
  Wide* entropies_;  // summed over the chunk's samples
};

bool summarise(const Chunk& chunk, int threads) {
  constexpr int64_t kValuesWorthAThread = 1 << 14;
  const Blocks blocks(chunk);
  const int64_t values = chunk.sizes.samples * blocks.lines * blocks.longest;
  return in_parallel_with_memory(
      blocks.count(), ceil_div(kValuesWorthAThread, values), threads,
      [&](Arena& arena) { return Summariser(chunk, blocks, arena); },
      [&](const Summariser& summariser, int64_t first, int64_t last) {
        for (int64_t index = first; index < last; ++index) summariser.add(blocks[index]);
      });
}

}  // namespace
}  // namespace mcdrop::cpu
