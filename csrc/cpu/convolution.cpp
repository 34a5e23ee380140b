// The convolution kernel. Built once per instruction set, with MCDROP_CONVOLUTION as its name.
#include "convolution.h"

#include "passes/threads.h"
#include "vector.h"

namespace mcdrop::cpu {
namespace {

// A tile is a few positions by a panel of outputs, or by half of a last one, in twelve registers.
constexpr int kTileVectors = 12;
constexpr int kPanelVectors = kPanelOutputs / kLanes, kHalfVectors = ceil_div(kPanelVectors, 2);
// A thread takes this many positions through all panels, while their inputs are in its cache.
constexpr int kSlabPositions = 96;
// Sums start anew after this many terms, which keeps their rounding errors small.
constexpr int64_t kBlockTerms = 256;
constexpr int64_t kMultiplyAddsPerThread = 1 << 19;

struct Sums {
  Floats at[kTileVectors];

  MCDROP_INLINE void operator+=(const Sums& other) {
    MCDROP_UNROLL
    for (int i = 0; i < kTileVectors; ++i) at[i] += other.at[i];
  }
};

// The channels that one sample of one row keeps.
struct Kept {
  int count;
  int* channels;

  // `keep` is null for all.
  void find(const Convolution& job, const bool* keep) {
    count = 0;
    for (int channel = 0; channel < job.channels; ++channel) {
      channels[count] = channel;
      count += !keep || keep[channel];
    }
  }
};

// One tap of one channel: where it is from a position's place in the input, and in a panel.
struct Term {
  int64_t input, weights;
};

// Channel by channel.
void list_terms(const Convolution& job, const Kept& kept, Term* terms) {
  for (int i = 0; i < kept.count; ++i) {
    const int64_t channel = kept.channels[i];
    for (int tap = 0; tap < job.taps; ++tap) {
      *terms++ = {job.tap_offsets[tap] + channel, (channel * job.taps + tap) * kPanelOutputs};
    }
  }
}

// Some consecutive positions. The last is repeated up to a whole tile.
struct Slab {
  int count;
  Offsets places[kSlabPositions];

  void find(const Convolution& job, int64_t index) {
    const int64_t first = index * kSlabPositions;
    count = int(least<int64_t>(kSlabPositions, job.lines * job.line_length - first));
    int64_t line = first / job.line_length, position = first % job.line_length;
    for (int i = 0; i < round_up(count, kTileVectors); ++i) {
      places[i] = {job.line_starts[line].input + position * job.position.input,
                   job.line_starts[line].output + position * job.position.output};
      if (i + 1 < count && ++position == job.line_length) position = 0, ++line;
    }
  }
};

template <int kVectors>
class Tile {
 public:
  static constexpr int kTilePositions = kTileVectors / kVectors;

  MCDROP_INLINE Tile(const Convolution& job, const Slab& slab, int first, int panel)
      : job_(job),
        places_(slab.places + first),
        positions_(least(kTilePositions, slab.count - first)),
        first_output_(panel * kPanelOutputs) {}

  MCDROP_INLINE Sums multiply(const float* input, const Term* terms, int64_t count) const {
    const float* panel = job_.weights + int64_t(first_output_) * job_.channels * job_.taps;
    const float* starts[kTilePositions];
    MCDROP_UNROLL
    for (int i = 0; i < kTilePositions; ++i) starts[i] = input + places_[i].input;
    Sums sums{};
    for (const Term* end = terms + count; terms < end; ++terms) {
      const float* weights = panel + terms->weights;
      MCDROP_UNROLL
      for (int i = 0; i < kTileVectors; ++i) {
        sums.at[i] = multiply_add(splat(starts[i / kVectors][terms->input]),
                                  load(weights + i % kVectors * kLanes), sums.at[i]);
      }
    }
    return sums;
  }

  MCDROP_INLINE void write(float* output, const Sums& sums) const {
    const int outputs = job_.outputs - first_output_;
    const Floats scale = splat(job_.scale);
    const auto write_all = [&](int positions, int outputs) __attribute__((always_inline)) {
      MCDROP_UNROLL
      for (int i = 0; i < kTileVectors; ++i) {
        const int position = i / kVectors, first = i % kVectors * kLanes;
        if (position >= positions || first >= outputs) continue;
        store(output + places_[position].output + first_output_ + first,
              multiply_add(sums.at[i], scale, load(job_.bias + first_output_ + first)),
              outputs - first);
      }
    };
    const bool whole = positions_ == kTilePositions && outputs >= kVectors * kLanes;
    whole ? write_all(kTilePositions, kVectors * kLanes) : write_all(positions_, outputs);
  }

 private:
  const Convolution& job_;
  const Offsets* places_;
  int positions_, first_output_;
};

// What one thread keeps for the samples of a row that it takes together.
struct Workspace {
  int64_t samples;
  Kept* kept;    // [sample], and a spare one
  Term* terms;   // those that one sample keeps, or all if there are several
  Sums* shares;  // [channel]

  Workspace(Arena& arena, const Convolution& job, int64_t samples)
      : samples(samples),
        kept(arena.take<Kept>(samples + 1)),
        terms(arena.take<Term>(int64_t(job.channels) * job.taps)),
        shares(arena.take<Sums>(samples > 1 ? job.channels : 0)) {
    int* channels = arena.take<int>((samples + 1) * job.channels);
    for (int64_t i = 0; kept && i <= samples; ++i) kept[i].channels = channels + i * job.channels;
  }

  void start(const Convolution& job, int64_t first_sample, int64_t row) const {
    for (int64_t i = 0; i < samples; ++i) {
      const int64_t image = (first_sample + i) * job.rows + row;
      kept[i].find(job, job.keep ? job.keep + image * job.channels : nullptr);
    }
    if (samples > 1) kept[samples].find(job, nullptr);
    list_terms(job, kept[samples > 1 ? samples : 0], terms);
  }
};

template <class Tile>
__attribute__((noinline)) void convolve_tile(const Convolution& job, const Tile& tile,
                                             const Workspace& space, const float* input,
                                             float* output) {
  const int64_t count = int64_t(space.kept->count) * job.taps;
  if (count <= kBlockTerms) return tile.write(output, tile.multiply(input, space.terms, count));
  Sums total{};
  for (int64_t first = 0; first < count; first += kBlockTerms) {
    total += tile.multiply(input, space.terms + first, least(kBlockTerms, count - first));
  }
  tile.write(output, total);
}

// For all samples of a row, whose input is the same.
template <class Tile>
__attribute__((noinline)) void sum_shares(const Convolution& job, const Tile& tile,
                                          const Workspace& space, const float* input,
                                          float* output) {
  for (int64_t channel = 0; channel < job.channels; ++channel) {
    space.shares[channel] = tile.multiply(input, space.terms + channel * job.taps, job.taps);
  }
  for (int64_t sample = 0; sample < job.samples; ++sample) {
    const Kept kept = space.kept[sample];
    Sums total{};
    for (int i = 0; i < kept.count; ++i) total += space.shares[kept.channels[i]];
    tile.write(output + sample * job.sample.output, total);
  }
}

template <class Tile>
void convolve_slab(const Convolution& job, const Slab& slab, int panel, const Workspace& space,
                   const float* input, float* output) {
  for (int position = 0; position < slab.count; position += Tile::kTilePositions) {
    const Tile tile(job, slab, position, panel);
    (space.samples > 1 ? sum_shares<Tile> : convolve_tile<Tile>)(job, tile, space, input, output);
  }
}

}  // namespace

Outcome MCDROP_CONVOLUTION(const Convolution& job, int threads) {
  // The shares take one whole convolution, and a sample alone takes a share of `1 / scale`.
  const bool by_shares = job.sample.input == 0 && job.taps > 1 && job.samples > 2 * job.scale;
  const int64_t together = by_shares ? job.samples : 1, images = job.rows * job.samples / together;
  const int64_t slabs = ceil_div<int64_t>(job.lines * job.line_length, kSlabPositions);
  const int panels = ceil_div(job.outputs, kPanelOutputs);
  const int64_t work = int64_t(job.channels) * (job.taps + together) * kPanelOutputs *
                       least<int64_t>(kSlabPositions, job.lines * job.line_length);
  const auto convolve = [&](const Workspace& space, int64_t first, int64_t last) {
    Slab slab;
    for (int64_t item = first; item < last; ++item) {
      const int panel = int(item % panels);
      const int64_t index = item / panels % slabs, image = item / panels / slabs;
      const int64_t sample = image / job.rows, row = image % job.rows;
      if (item == first || panel == 0) slab.find(job, index);
      if (item == first || panel + index == 0) space.start(job, sample, row);
      const float* input = job.input + sample * job.sample.input + row * job.row.input;
      float* output = job.output + sample * job.sample.output + row * job.row.output;
      if (job.outputs - panel * kPanelOutputs > kHalfVectors * kLanes) {
        convolve_slab<Tile<kPanelVectors>>(job, slab, panel, space, input, output);
      } else {
        convolve_slab<Tile<kHalfVectors>>(job, slab, panel, space, input, output);
      }
    }
  };
  const bool had_memory = in_parallel_with_memory(
      images * slabs * panels, ceil_div(kMultiplyAddsPerThread, work), threads,
      [&](Arena& arena) { return Workspace(arena, job, together); }, convolve);
  return had_memory ? Outcome::done : Outcome::out_of_memory;
}

}  // namespace mcdrop::cpu
